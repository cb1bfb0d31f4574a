"""The ways in which builds of llama.cpp differ in what they hand to a template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Build:
    """The default stands for another engine, which passes on what it is sent and adds nothing."""

    old: bool = False  # like build 9222, it knows neither deferred tools nor an effort of reasoning
    preserves_reasoning: bool = False  # unless a request says otherwise
    effort_levels: tuple[str, ...] = ()  # those that the template names

    @classmethod
    def of(cls, props: Mapping[str, Any]) -> "Build":
        """Tells the build from llama.cpp's /props, where only the newer ones list a template's levels of effort."""
        levels = (props.get("chat_template_caps") or {}).get("reasoning_effort_levels")
        if levels is None:
            return cls(old=True)
        return cls(preserves_reasoning=True, effort_levels=tuple(levels))
