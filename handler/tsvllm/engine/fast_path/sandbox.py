"""Compiles a chat template as Transformers does, with a sandbox that remembers its verdicts.

Jinja's sandbox judges every `message.role` and `loop.first` anew, which is most of a render's cost.
"""

from functools import lru_cache
from typing import Any

from jinja2 import Template

_DICT_ATTRIBUTES = frozenset(dir(dict))
_MAX_VERDICTS = 1000


@lru_cache(maxsize=8)
def compile_template(source: str) -> Template:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment.overlay()
    checked_getattr, is_safe = environment.getattr, environment.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def quick_getattr(value: Any, name: str) -> Any:
        if type(value) is dict and name in value and name not in _DICT_ATTRIBUTES:
            return value[name]
        return checked_getattr(value, name)

    def remembered_is_safe(value: Any, name: str, found: Any) -> bool:
        key = (type(value), name)  # all that the sandbox goes by
        if key not in verdicts:
            if len(verdicts) >= _MAX_VERDICTS:
                verdicts.clear()
            verdicts[key] = is_safe(value, name, found)
        return verdicts[key]

    environment.getattr, environment.is_safe_attribute = quick_getattr, remembered_is_safe
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which each render would flatten
    return template
