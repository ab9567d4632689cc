"""The benchmark of silent mistakes, and of sound scripts that resemble them."""
