"""Reads the page that `analyze --html` writes as a tree of elements."""

import re
from xml.etree import ElementTree


def parsed(page):
    """Only `meta` and `br` keep the page from being XML."""
    return ElementTree.fromstring(re.sub(r"(?s)<!doctype html>|<head>.*</head>|<br>", "", page))


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


def part(page, id):
    return page.find(f".//*[@id='{id}']")
