"""Running the two Java programs that pycocoevalcap ships."""

import os
import shutil
from importlib import resources
from pathlib import Path


class JavaError(Exception):
    """Java is absent, failed or did not answer. Scoring goes on without it, and passes the reason on."""


def java_command() -> list[str]:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java") or (home and shutil.which("java", path=str(Path(home, "bin"))))
    if not java:
        raise JavaError("Java was not found; install a Java runtime, version 8 or later")
    # METEOR reads and writes numbers in the default locale, and text in the default encoding.
    return [java, "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US", "-XX:-UsePerfData"]


def jar(folder: str, name: str) -> Path:
    return Path(str(resources.files(f"pycocoevalcap.{folder}") / name))


def last_words(stderr: bytes) -> str:
    """The line of Java's error output that says most."""
    lines = [line for line in stderr.decode(errors="replace").splitlines() if line.strip() and not line[0].isspace()]
    return lines[-1][:200] if lines else "no message"
