"""BVLC's `caffe._caffe` extension module: the package's attributes, plus Blob, BlobVec and Solver."""

from caffe import __getattr__
from caffe.blob import Blob
from caffe.blob import BlobList as BlobVec
from caffe.solvers.solver import Solver

__all__ = ["Blob", "BlobVec", "Solver", "__getattr__"]
