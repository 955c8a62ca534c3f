# Turns the ```cpp blocks of a Markdown page into a GoogleTest program.
#
# A block holds statements, and becomes a test named after its heading. Its #include lines move to
# the top of the program, and an assert that fails is reported with its line on the page. These
# words may follow ```cpp:
#
#   declarations   The block goes at namespace scope, for the blocks after it to use.
#   gpu            Only nvcc compiles the block, and its test is skipped without a GPU.

function emit(line) { program = program line "\n" }

function fail(cause) {
  print FILENAME ":" FNR ": " cause > "/dev/stderr"
  failed = 1
  exit 1
}

function begin_block(  i) {
  gpu = declarations = 0
  for (i = 2; i <= NF; ++i) {
    if ($i == "gpu") gpu = 1
    else if ($i == "declarations") declarations = 1
    else fail("unknown word after ```cpp: " $i)
  }
  name = heading "_line_" FNR
  if (gpu) emit("#ifdef __CUDACC__")
  # nvcc allows no device lambda in a TEST's own body, which is a private member.
  if (!declarations) emit("void " name "() {")
  emit("#line " (FNR + 1) " \"" FILENAME "\"")
}

function end_block() {
  if (!declarations) emit("}")
  if (gpu) emit("#endif")
  if (declarations) return
  ++tests
  emit("TEST(Page, " name ") {")
  if (gpu) emit("if (emberkv::gpu_count() == 0) GTEST_SKIP() << \"no GPU\";\n#ifdef __CUDACC__")
  emit(name "();")
  if (gpu) emit("#endif")
  emit("}")
}

/^ *```/ {
  if (in_cpp) end_block()
  in_cpp = !fenced && $1 == "```cpp"
  if (in_cpp) begin_block()
  fenced = !fenced
  next
}

in_cpp && /^#include/ {
  includes = includes (gpu ? "#ifdef __CUDACC__\n" $0 "\n#endif" : $0) "\n"
  emit("")
  next
}

in_cpp { emit($0) }

!fenced && /^#+ / {
  heading = $0
  sub(/^[^A-Za-z]+/, "", heading)
  gsub(/[^A-Za-z0-9]+/, "_", heading)
}

END {
  if (failed) exit 1
  if (fenced) fail("a block is not closed")
  if (!tests) fail("the page has no ```cpp block to run")
  print "#include <gtest/gtest.h>\n#include \"emberkv/options.h\"\n" includes
  print "#undef assert\n#define assert(...) EXPECT_TRUE((__VA_ARGS__))"
  print "namespace page {\n" program "}"
  print "int main(int argc, char** argv) {"
  print "  testing::InitGoogleTest(&argc, argv);\n  return RUN_ALL_TESTS();\n}"
}
