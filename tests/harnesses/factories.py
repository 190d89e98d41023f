"""Factories for `/v1/models` entries and harness targets."""

from anvil.config.sections.quality import WORK_CLASSES
from anvil.harnesses.target import ModelListEntry, ModelPreferences, choose_target

URL = "http://gateway.test:26845"
KEY = "anvil-secret-key"


def make_list_entry(name, context=65536, **overrides):
    defaults = {"max_output_tokens": context, "tools": True, "images": False, "available": True}
    defaults |= {"cloud": False, "preset": False, "rungs": None}
    return ModelListEntry(id=name, context_window=context, **defaults | overrides)


def make_preset_entries(*, without=()):
    return [
        make_list_entry(f"anvil/{name}", preset=True, rungs=int(name not in without))
        for name in (*WORK_CLASSES, "auto")
    ]


def make_target(*listing, key=KEY, **preferences):
    return choose_target(URL, key, listing, ModelPreferences(**preferences))
