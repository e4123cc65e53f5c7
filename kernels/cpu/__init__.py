"""The CPU back end: `kernels.arithmetic`, traced into vector code and compiled by LLVM for this machine."""
