from emberkv._command import main

main()
