"""Real chat templates, from TRL's package and from the Hub."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

_TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
_SUPPORTED = (
    r"(deepseek_r1_distill|gemma[34]?|gptoss|llama3|mistral|olmo3|phi[34]|qwen[23]|smollm2)(_|$)"
)
_ON_THE_HUB = {
    "granite3_3": ("ibm-granite/granite-3.3-2b-instruct", "tokenizer_config.json"),
    "granite4": ("ibm-granite/granite-4.0-350m", "chat_template.jinja"),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"),
}
# TRL has no template like Mistral v0.3's. This one has the same rules: a tool call's id has nine
# characters, a message with tool calls has no content, the other roles alternate, and the system
# prompt is rendered only if the last message is the user's.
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

# TRL also lacks Ministral 3's template, which takes reasoning only as a content block.
MINISTRAL_3_LIKE = """
{%- for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}
  {%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'system' and loop.first %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]
  {%- elif m.role == 'user' %}[INST]{{ m.content }}[/INST]
  {%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
  {%- elif m.role != 'assistant' %}{{ raise_exception('Unknown role') }}
  {%- else %}
    {%- if m.content is string %}{{ m.content }}{% else %}
      {%- for block in m.content %}[THINK]{{ block.thinking }}[/THINK]{% endfor %}
    {%- endif %}
    {%- for call in m.tool_calls %}
      {{- '[TOOL_CALLS]' + call.function.name + '[ARGS]' + call.function.arguments | tojson }}
    {%- endfor %}{{ eos_token }}
  {%- endif %}
  {%- if tools and loop.first %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- endfor %}"""
_STAND_INS = {"mistral_v3_like": MISTRAL_V3_LIKE, "ministral_3_like": MINISTRAL_3_LIKE}


def template(name):
    """Returns a chat template's source. A test that needs one from the Hub is `real_model`."""
    if name in _STAND_INS:
        return _STAND_INS[name]
    if name not in _ON_THE_HUB:
        return (_TRL_TEMPLATES / f"{name}.jinja").read_text()
    file = Path(hf_hub_download(*_ON_THE_HUB[name]))
    text = file.read_text()
    return json.loads(text)["chat_template"] if file.suffix == ".json" else text


def supported_templates():
    """Returns the names of the templates for the natively supported model families."""
    names = sorted(path.stem for path in _TRL_TEMPLATES.glob("*.jinja"))
    return [name for name in names if re.match(_SUPPORTED, name)] + [*_STAND_INS, *_ON_THE_HUB]


def template_case(name, *values):
    """Returns a pytest parameter set, marked `real_model` if the template must be downloaded."""
    marks = [pytest.mark.real_model] if name in _ON_THE_HUB else []
    return pytest.param(name, *values, marks=marks, id=name)
