"""`opencv_worker.py DIRECTORY...` runs each directory's Caffe net in OpenCV 4, which has its own interpreter.

It reads net.prototxt, net.caffemodel and inputs.npz, and writes the net's output to output.npy.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

for directory in map(Path, sys.argv[1:]):
    net = cv2.dnn.readNetFromCaffe(str(directory / "net.prototxt"), str(directory / "net.caffemodel"))
    for name, array in np.load(directory / "inputs.npz").items():
        net.setInput(array, name)
    np.save(directory / "output.npy", net.forward())
