"""BVLC's `caffe.pycaffe` module, from which scripts import Net and the solvers."""

from caffe import __getattr__

__all__ = ["__getattr__"]
