"""Unpatched mPLUG-2 on the transformers that it was written for, without our shims."""

import sys
import types

from mams_patches.mplug2 import regression


def record_script(packages, *arguments):
    sys.path.insert(0, str(packages))
    for name in [name for name in sys.modules if name.startswith("huggingface_hub")]:
        del sys.modules[name]  # Our modules keep today's, and transformers 4 gets its own.
    # It wants an older `tokenizers`, which upstream's Python tokenizer never uses.
    sys.modules["transformers.dependency_versions_check"] = check = types.ModuleType("dependency_versions_check")
    check.dep_version_check = None

    import transformers

    assert transformers.__version__ == "4.14.1"
    regression.record_script(*arguments, shims=False)
