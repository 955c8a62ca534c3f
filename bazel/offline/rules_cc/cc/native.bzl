"""A file that defines CcInfo cannot also name the built-in one, so this file does."""

# buildifier: disable=native-cc-info
NativeCcInfo = CcInfo
