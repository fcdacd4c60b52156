"""Templates, each with whether vLLM hands it a message's content as a list of parts."""

_EACH = "{%% for m in messages %%}%s{%% endfor %%}"
_MACRO = "{%% macro show(a, %s) %%}{%% for x in %s %%}{%% endfor %%}{%% endmacro %%}"
CONTENT_LOOPS = {
    _EACH % "{{ m.content }}{% for call in m.tool_calls %}{% endfor %}": False,
    _EACH % "{% for x in m.content %}{% endfor %}": True,
    _EACH % "{% for x in m['content'][1:] | selectattr('text') %}{% endfor %}": True,
    _EACH % "{% set content = m.content %}{% for x in content %}{% endfor %}": True,
    _EACH % "{% set parts = m.content %}{% for x in parts %}{% endfor %}": False,
    "{% set rest = messages[1:] %}{% set all = rest | list %}"
    "{% for m in all %}{% for x in m.content %}{% endfor %}{% endfor %}": True,
    "{% for d in documents %}{% for x in d.content %}{% endfor %}{% endfor %}": False,
    "{% for x in messages[0].content %}{% endfor %}": False,
    _MACRO % ("b", "b") + _EACH % "{{ show(1, m.content) }}": True,
    _MACRO % ("b", "b") + _EACH % "{{ show(1, b=m.content) }}": True,
    _MACRO % ("content", "content") + _EACH % "{{ show(m.content, 1) }}": False,
}
