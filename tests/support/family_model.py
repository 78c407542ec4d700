"""Scripted models that have a real family's chat template and tokens, and write as it does.

folder = write_family_model(tmp_path / "glm", FAMILIES["glm"], reference_data / "templates")
gguf = convert_family_model(folder, tmp_path / "glm.gguf")
body = SCENES["call"].build_request(FAMILIES["glm"])
"""

import json
import re
from dataclasses import dataclass, field

from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support import ngram_model
from tests.support.llamacpp import convert_smollm

THOUGHT = "The user asks about Oslo."
RESULT = "Sunny and 21 degrees."
WEATHER, CLOCK = ("weather", {"city": "Oslo", "days": 2}), ("clock", {"zone": "CET"})
# llama.cpp's converter makes these of Gemma 4's control tokens visible.
_VISIBLE_IN_GGUF = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')


def _build_object_schema(**types):
    properties = {name: {"type": kind, "description": name} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


def _build_tool(name, **types):
    function = {"name": name, "description": f"Reads the {name}."}
    return {
        "type": "function",
        "function": function | {"parameters": _build_object_schema(**types)},
    }


TOOLS = [_build_tool("weather", city="string", days="integer"), _build_tool("clock", zone="string")]
JSON_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "sky", "schema": _build_object_schema(sky="string")},
}


@dataclass(frozen=True)
class Scene:
    """What the model writes if `cue` is anywhere in its prompt, and a request that has the cue.

    `otherwise` has the scenes that it plays if a grammar forbids this one. A scene that `resumes`
    is only its content, because the reasoning and the answer's header are already in the prompt.
    """

    cue: str
    content: str = ""
    calls: tuple = ()
    thinks: bool = False
    fields: dict = field(default_factory=dict)
    otherwise: tuple = ()
    resumes: bool = False

    def suits(self, family):
        if "tools" in self.fields and not family.write_calls:
            return False
        if len(self.calls) > 1 and not family.has_parallel_calls:
            return False
        return bool(family.thought) or not self.thinks

    def get_reasoning(self, family):
        return THOUGHT if self.thinks or family.always_thinks else ""

    def write(self, family):
        """Return the model's output, without its end token."""
        if self.resumes:
            return self.content
        thought = family.thought.format(THOUGHT) if self.get_reasoning(family) else ""
        if self.calls:
            return thought + family.write_calls(self.calls)
        return thought + family.answer.format(self.content)

    def build_request(self, family):
        """Return the body of a chat completion, without `model`."""
        body = {"messages": [{"role": "user", "content": self.cue}], "max_tokens": 100}
        if family.switch:
            body["chat_template_kwargs"] = {family.switch: self.thinks}
        return body | {"temperature": 0} | self.fields


_CALL = {"name": WEATHER[0], "arguments": json.dumps(WEATHER[1])}
_SECOND_TURN = [
    {"role": "user", "content": "What is the weather?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefgh0", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "abcdefgh0", "name": "weather", "content": RESULT},
]
_WITH_TOOLS, _WITH_JSON = {"tools": TOOLS}, {"response_format": JSON_FORMAT}
_SKY = '{"sky": "blue"}'
_FENCED_SKY = f"```json\n{_SKY}\n```"  # llama-server's grammar demands a fence of some families.
_OTHER_SKIES = (Scene("", _FENCED_SKY, thinks=True),)
_OTHER_SKIES += tuple(Scene("", text, resumes=True) for text in (_SKY, _FENCED_SKY))
_BARE_CALL = json.dumps({"name": WEATHER[0], "arguments": WEATHER[1]})
_FORCED_CALLS = (
    Scene("", calls=(WEATHER,), fields=_WITH_TOOLS),
    *(
        Scene("", text, resumes=resumes)
        for resumes in (False, True)
        for text in (_BARE_CALL, f"```json\n{_BARE_CALL}\n```")
    ),
    Scene("", f"<tool_call>\n{_BARE_CALL}\n</tool_call>"),  # the fallback format
)
# The first is also the answer to a prompt that has no cue. Of several cues, the last-listed wins.
SCENES = {
    "greeting": Scene("Say hello.", "Hello there, friend.", otherwise=_FORCED_CALLS),
    "thought": Scene("Think first.", "Blue, mostly.", thinks=True),
    "json": Scene("Answer in JSON.", _SKY, (), False, _WITH_JSON, (Scene("", _FENCED_SKY),)),
    "thought-json": Scene("Think, then use JSON.", _SKY, (), True, _WITH_JSON, _OTHER_SKIES),
    "call": Scene("What is the weather?", "", (WEATHER,), False, _WITH_TOOLS, _FORCED_CALLS[1:]),
    "thought-call": Scene("Think, then call.", "", (WEATHER,), True, _WITH_TOOLS),
    "parallel": Scene(
        "Get the weather and the time.",
        calls=(WEATHER, CLOCK),
        fields=_WITH_TOOLS | {"parallel_tool_calls": True},
    ),
    "braces": Scene("A set:", "A set:{1, 2}", fields=_WITH_TOOLS),
    "result": Scene(
        RESULT, "It is sunny in Oslo.", fields=_WITH_TOOLS | {"messages": _SECOND_TURN}
    ),
}


def write_family_model(folder, family, templates, scenes=SCENES, *, context=8192):
    """Write a safetensors checkpoint. `templates` is the folder that has the family's template."""
    folder.mkdir(parents=True, exist_ok=True)
    ends = list(dict.fromkeys(filter(None, [family.end, family.call_end])))
    control = [*filter(None, [family.bos]), *ends, *family.control.split()]
    # A cue is a token too, so a script that repeats its cue can be continued from there.
    markers = [*family.markers.split(), *(s.cue for s in scenes.values() if s.suits(family))]
    words = family.words.split()
    scripts = {
        scene.cue: [
            [*_split(each.write(family), control + markers + words), ends[-1 if each.calls else 0]]
            for each in (scene, *scene.otherwise)
            if each.suits(family)
        ]
        for scene in scenes.values()
        if scene.suits(family)
    }
    pieces = [piece for choices in scripts.values() for script in choices for piece in script]
    tokenizer = _build_tokenizer(pieces, control, markers)
    tokenizer.save(str(folder / "tokenizer.json"))

    def find_id(piece):
        return tokenizer.token_to_id(piece if piece in control + markers else _spell(piece))

    ids = [[list(map(find_id, script)) for script in choices] for choices in scripts.values()]
    cues, vocab_size = list(map(tokenizer.token_to_id, scripts)), tokenizer.get_vocab_size()
    tensors = ngram_model.build_tensors(vocab_size, cues, [ids[0], *ids])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    intermediate_size, hidden_size = tensors["model.layers.0.mlp.up_proj.weight"].shape
    end_ids, bos_id = list(map(find_id, ends)), find_id(family.bos or family.end)
    config = {
        **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float32"},
        **{"vocab_size": vocab_size, "hidden_size": hidden_size, "num_hidden_layers": 1},
        **{"intermediate_size": intermediate_size, "head_dim": ngram_model.HEAD_DIM},
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), ngram_model.NUM_HEADS),
        **{"rope_theta": ngram_model.ROPE_THETA, "max_position_embeddings": context},
        **{"rms_norm_eps": 1e-6, "tie_word_embeddings": False},
        **{"bos_token_id": bos_id, "eos_token_id": end_ids},
    }
    settings = {"bos_token": family.bos, "eos_token": family.end}
    settings["chat_template"] = (templates / family.template).read_text()
    files = {"config": config, "tokenizer_config": settings}
    files["generation_config"] = {"bos_token_id": bos_id, "eos_token_id": end_ids}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def convert_family_model(folder, path):
    """Convert the checkpoint to a GGUF, with the token types that llama.cpp's converter gives."""

    def is_control(token):
        looks_special = re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", token["content"])
        is_visible = _VISIBLE_IN_GGUF.fullmatch(token["content"])
        return (token["special"] or looks_special) and not is_visible

    # A build without F16C is several times slower on float16.
    return convert_smollm(folder, path, is_control, is_half=False)


def _split(text, markers):
    """Split an output into its markers and the texts between them, with long texts halved."""
    pieces = []
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text)):
        middle = len(part) // 2
        pieces += [part] if part in markers or middle < 8 else [part[:middle], part[middle:]]
    return pieces


def _spell(text):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level.pre_tokenize_str(text)[0][0]


def _build_tokenizer(pieces, control, added):
    """No merge leads to a piece, so the model writes pieces but never reads one in a prompt."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merge = (letters[-1], letters[-1])  # llama.cpp refuses a vocabulary that has no merges.
    words = [_spell(piece) for piece in pieces if piece not in control + added]
    tokens = dict.fromkeys([*letters, "".join(merge), *words])
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [merge]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(control)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    return tokenizer
