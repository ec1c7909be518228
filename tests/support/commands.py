"""Reading what a command refuses or writes."""

from html.parser import HTMLParser

import pytest

from mams_patches.errors import exit_status


def refusal(command, *arguments):
    with pytest.raises(Exception) as caught:
        command(*arguments)
    assert exit_status(caught.value) == 2, caught.value
    return str(caught.value)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text
