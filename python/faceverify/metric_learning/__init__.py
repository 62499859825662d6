"""PCA, LMNN and pair mining."""
