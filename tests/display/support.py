"""Read a display as a browser would, so that tests see its text and its pictures."""

import base64
import json
import re
import sys
import zlib
from html.parser import HTMLParser
from unittest import mock

import numpy as np


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.text, self.tags, self.pictures, self._within = "", set(), [], None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._within = dict(attributes).get("type", tag) if tag in ("script", "style") else None

    def handle_endtag(self, tag):
        self._within = None

    def handle_data(self, data):
        if self._within == "application/json":
            self.pictures.append(Picture(json.loads(data)))
        elif self._within is None:
            self.text += data


class Picture:
    def __init__(self, config):
        axes = sorted(config["xAxisSpecs"] + config["yAxisSpecs"], key=lambda axis: axis["name"])
        self.labels = [axis["label"] for axis in axes]
        values = np.frombuffer(base64.b64decode(config["arrayBase64"]), config["arrayDtype"])
        self.values = values.reshape([axis["end"] for axis in axes])


def unpacked(source):
    (packed,) = re.findall(r">\s*(eN[A-Za-z0-9+/=]{100,})</script>", source)
    return Page(zlib.decompress(base64.b64decode(packed)).decode())


def folding(node):
    return unpacked(node._repr_html_())


def plain(node):
    with mock.patch.dict(sys.modules, treescope=None):
        return Page(node._repr_html_())
