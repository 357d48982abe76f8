"""Real chat templates, from TRL's package."""

import re
from importlib.util import find_spec
from pathlib import Path

_FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
_SUPPORTED = r"(deepseek_r1_distill|gemma3?|llama3|mistral|phi[34]|qwen[23]|smollm2)(_|$)"
# TRL has none of Mistral v0.3's kind. This one has its rules: an id has nine characters, a call has
# no text beside it, the other turns alternate, and only a last message of the user's gets the
# system's.
MISTRAL_V3_LIKE = """
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- set turns = messages[1 if system else 0:] %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}{% endif %}
{%- endfor %}
{%- for m in turns %}
  {%- if m.role == 'user' %}
    {%- if tools and loop.first %}[AVAILABLE_TOOLS] {{ tools | tojson }}{% endif %}
    {{- '[INST] ' + (system if loop.last else '') + m.content + '[/INST]' }}
  {%- elif m.tool_calls %}
    {%- if m.tool_calls | map(attribute='id') | map('length') | reject('eq', 9) | list %}
      {{- raise_exception('An id must have nine characters') }}
    {%- endif %}
    {{- '[TOOL_CALLS] [' }}
    {%- for call in m.tool_calls %}
      {{- (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' }}
      {{- ']' if loop.last else ', ' }}
    {%- endfor %}{{ eos_token }}
  {%- elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]
  {%- elif m.role == 'assistant' %} {{ m.content + eos_token }}
  {%- endif %}
{%- endfor %}"""


def template(name):
    if name == "mistral_v3_like":
        return MISTRAL_V3_LIKE
    return (_FOLDER / f"{name}.jinja").read_text()


def supported_templates():
    """The names of those for the families that lorabay serves."""
    names = sorted(path.stem for path in _FOLDER.glob("*.jinja"))
    return [name for name in names if re.match(_SUPPORTED, name)] + ["mistral_v3_like"]
