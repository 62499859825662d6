"""A parser for the HTML report."""

import base64
from html.parser import HTMLParser

import cv2
import numpy as np


class ReportPage(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags = []
        self.style = ""
        self.text_nodes = []
        self.size = file.stat().st_size
        self.feed(file.read_text(encoding="utf-8"))
        self.text = " ".join("".join(self.text_nodes).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem == "style":
            self.style += data
        else:
            self.text_nodes.append(data)

    def get_attribute_values(self, tag, name):
        return [values[name] for other_tag, values in self.tags if other_tag == tag and name in values]

    @property
    def images(self):
        files = (base64.b64decode(url.partition(",")[2]) for url in self.get_attribute_values("img", "src"))
        return [cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR) for file in files]
