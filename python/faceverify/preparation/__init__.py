"""Conversion of a labelled training set to LMDBs and to prototxts that train on them."""
