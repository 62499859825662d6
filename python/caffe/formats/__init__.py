"""Reading and writing Caffe's files. Nothing here imports torch."""
