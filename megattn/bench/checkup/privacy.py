"""Takes what may identify a person or a machine out of an error's text. The rest of a report holds no such thing."""

from __future__ import annotations

import os
import re
import socket

_PRIVATE_VARIABLES = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH|HOST|ADDR|PROXY|PROJECT|USER|LOGNAME", re.I)
_PATTERNS = (
    r"\w+://\S+",  # URLs
    r"\S+@\S+",  # accounts
    r"(?<![\w.])(?:~|[A-Z]:)?(?:[/\\][^\s/\\'\"]+){2,}",  # absolute paths
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b",  # IPv4
    r"(?<![\w:])(?=[0-9a-f:]*(?:::|(?::\w+){7}))[0-9a-f]*:[0-9a-f:]+(?![\w:])",  # IPv6
    r"\b[\w-]+(?:\.[\w-]+)*\.(?:internal|local|svc|com|net|org|io|edu)\b",  # domain names
    r"\b[a-z][\w.-]*(?<!\.py)(?<!\.cc)(?<!\.h)(?<!\.cpp):\d{4,5}\b",  # a host with its port
    r"\bt1v-[\w-]+|\bgke-[\w-]+",  # the names that Cloud TPU and GKE give their hosts
    r"\b(?:hf_|ya29\.|AIza|AKIA|ghp_)[\w.-]{12,}|\bBearer \S+",  # tokens
)
_LONGEST = 600


def anonymous(text: str) -> str:
    values = [socket.gethostname(), *(value for name, value in os.environ.items() if _PRIVATE_VARIABLES.search(name))]
    words = {word for value in values for word in (value, *value.split(",")) if len(word) > 1 and not word.isdigit()}
    known = [rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])" for word in sorted(words, key=len, reverse=True)]
    hidden = re.sub("|".join([*_PATTERNS[:3], *known, *_PATTERNS[3:]]), "(hidden)", text[: 10 * _LONGEST])
    return " ".join(hidden.split())[:_LONGEST]
