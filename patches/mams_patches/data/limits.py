"""Sizes beyond which an input is refused. Each lies far above any data set we know; docs/data.md lists them."""

MIB = 2**20

MAX_TEXT_BYTES = 1024 * MIB  # an annotation file, or all that is unpacked from one archive
MAX_ARCHIVE_MEMBERS = 10_000
MAX_LINE_CHARACTERS = 4 * MIB  # formats with a record a line; a JSON document may be one line of any length
MAX_CAPTION_CHARACTERS = 10_000  # ROUGE-L and METEOR take time quadratic in it
MAX_JSON_DEPTH = 64
MAX_FRAMES = 1024  # that a new run samples from each video
MAX_FRAME_PIXELS = 8192 * 8192
