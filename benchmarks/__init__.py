"""The benchmarks. This file keeps Opacus's package of the same name from hiding them."""
