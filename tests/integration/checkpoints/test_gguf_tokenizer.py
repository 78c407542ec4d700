"""Tokenizers built from GGUF headers, against llama.cpp's cases, its program and the originals."""

import base64
import json
import random
import re
import subprocess
from functools import cache

import gguf
import numpy as np
import pytest
import tokenizers

from berth.checkpoints.gguf_header import read_header
from berth.checkpoints.gguf_pre_tokenizers import PRE_TOKENIZERS
from berth.checkpoints.gguf_tokenizer import GgufVocabulary
from berth.checkpoints.store import open_checkpoint
from berth.errors import InputError
from berth.inference.text.grammar import GrammarCompiler
from berth.inference.text.input_processor import InputProcessor
from berth.inference.text.prompts import ChatPrompt, FimPrompt
from berth.inference.text.reply_rules import OutputConstraint
from berth.inference.text.tokenizer import ESCAPE_MARK, Tokenizer
from berth.protocol.escaping import TokenEscaper
from tests.support import llamacpp
from tests.support.engines import make_config
from tests.support.shapes import write_dense_gguf
from tests.support.tiny_gguf import write_tiny_gguf

SEPARATOR = "\n__ggml_vocab_test__\n"
WITH_CASES = (
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2"),
    *("llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)
WITH_SPECIAL_TOKENS = ("bert-bge", "llama-spm", "mpt", "nomic-bert-moe", "phi-3", "qwen2", "refact")
# The llama.cpp that the tests install is older than these names. Gemma 4 has cases of its own.
# llama.cpp splits none of Kimi's words at a capital letter, so tiktoken is the reference there.
UNCOMPARED_NAMES = {"minicpm5", "granite-embed-multi-97m", "gemma4", "kimi-k2"}
# There is no "~", which that llama.cpp does not count as a symbol.
WORDS = [
    *re.findall(r"\S+", "the The THE camelCase HTTPServer don't DON'T we'll I'M 's aaa aaaaaa"),
    *re.findall(r"\S+", '0 12 345 6789 3.14 ½ ٣٤ ... ---- ( ) [ ] { } / // \\ ` ^ | $ + < > _ # "'),
    *re.findall(r"\S+", ", ! ? … 。 “ € café naïve мир 中文 你好世界 カタカナ ภาษา مرحبا 😀 👩‍💻"),
    *[" "] * 25,
    *("  ", "   ", " " * 19, "\n", "\n", "\n\n", "\r\n", "\t", " \n"),
]


def make_texts(count, extra_words=()):
    rng = random.Random(0)
    return ["".join(rng.choices([*WORDS, *extra_words], k=rng.randrange(14))) for _ in range(count)]


def load(path):
    """Return a file's header, its vocabulary and the engine's tokenizer."""
    with path.open("rb") as file:
        header = read_header(file, path.stat().st_size, keep_vocabulary=True)
    vocabulary = GgufVocabulary(header.metadata, path)
    return header, vocabulary, Tokenizer(vocabulary.build_tokenizer())


def run_llama_tokenize(path, text):
    """Return the ids of a text, with its special tokens, and the ids that end generation."""
    program = llamacpp.real_server().with_name("llama-tokenize")
    command = [program, "--model", path, "--ids", "--no-escape", "--stdin"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    end_ids = re.findall(rb"EOG token += (\d+)", result.stderr)
    return json.loads(result.stdout), sorted(map(int, end_ids))


@pytest.fixture(scope="module")
def load_case(llama_cpp_source):
    """Load one of llama.cpp's vocabulary files, keeping those that several tests use."""

    def load_by_name(name):
        path = llama_cpp_source / f"models/ggml-vocab-{name}.gguf"
        return path, *load(path)

    load_once = cache(load_by_name)
    yield lambda name: load_once(name) if name in WITH_SPECIAL_TOKENS else load_by_name(name)
    load_once.cache_clear()


@pytest.mark.parametrize("name", WITH_CASES)
def test_llama_cpps_cases_are_encoded_and_decoded(load_case, name):
    path, _, _, tokenizer = load_case(name)
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode()
    texts = inputs.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        token_ids = tokenizer.encode(text, add_special_tokens=False, parse_special=False)
        assert token_ids == list(map(int, line.split())), text
        if name != "bert-bge":  # WordPiece loses case, accents and white space.
            pieces = (tokenizer.detokenize_message(t, i == 0) for i, t in enumerate(token_ids))
            assert b"".join(pieces).decode() == tokenizer.decode(token_ids) == text


@pytest.mark.parametrize("name", WITH_SPECIAL_TOKENS)
def test_special_tokens_and_end_tokens_are_those_of_llama_cpp(load_case, name):
    path, header, vocabulary, tokenizer = load_case(name)
    text = "".join(make_texts(300, sorted(header.control_tokens.texts)[:12]))
    token_ids, end_ids = run_llama_tokenize(path, text)
    assert tokenizer.encode(text, add_special_tokens=True) == token_ids
    assert vocabulary.end_token_ids == end_ids
    assert len(set(token_ids) & set(tokenizer.special_token_ids.values())) > 1


@pytest.fixture(scope="module")
def unsplit_bpe():
    """A vocabulary that merges across every kind of boundary, so that any wrong split shows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=["<s>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(make_texts(1000), trainer)
    return json.loads(tokenizer.to_str())["model"]


def write_vocabulary(path, **keys):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        value_type = gguf.GGUFValueType.UINT32 if key.endswith("_id") else None
        value_type = value_type or gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, value_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_every_pre_tokenizer_splits_as_llama_cpp_does(unsplit_bpe, tmp_path):
    tokens = sorted(unsplit_bpe["vocab"], key=unsplit_bpe["vocab"].get)
    text, different = "<s>".join(make_texts(150)), []
    first_names = {each: name for name, each in reversed(PRE_TOKENIZERS.items())}
    for name in sorted({*first_names.values()} - UNCOMPARED_NAMES):
        path = write_vocabulary(
            tmp_path / f"{name}.gguf",
            model="gpt2",
            pre=name,
            tokens=tokens,
            token_type=[3] + [1] * (len(tokens) - 1),
            merges=[" ".join(merge) for merge in unsplit_bpe["merges"]],
            bos_token_id=0,
        )
        if load(path)[2].encode(text, add_special_tokens=True) != run_llama_tokenize(path, text)[0]:
            different.append(name)
    assert not different


def test_smollm_has_the_tokenizer_of_its_original(smollm, smollm_gguf):
    original = Tokenizer(tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json")))
    _, _, tokenizer = load(smollm_gguf)
    assert tokenizer.special_token_ids == original.special_token_ids
    for text in make_texts(500, original.special_token_ids):
        token_ids = original.encode(text, add_special_tokens=True)
        assert tokenizer.encode(text, add_special_tokens=True) == token_ids
        assert tokenizer.decode(token_ids) == original.decode(token_ids)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen2", "refact"])
def test_an_escaped_message_spells_no_control_token(load_case, name):
    _, header, _, tokenizer = load_case(name)
    text = "a " + " ".join(sorted(tokenizer.special_token_ids))
    escaped = TokenEscaper(header.control_tokens.texts, ESCAPE_MARK, None).escape_value(text)
    token_ids = tokenizer.encode(escaped, add_special_tokens=False)
    assert set(token_ids).isdisjoint(tokenizer.special_token_ids.values())
    assert tokenizer.decode(token_ids) == text


@pytest.mark.parametrize("name", ["llama-spm", "refact"])
def test_a_grammar_allows_its_text_and_then_only_an_end_token(load_case, name):
    _, header, vocabulary, tokenizer = load_case(name)
    vocab_size, value = len(header.metadata["tokenizer.ggml.tokens"]), "naïve 😀 </s>"
    end_ids = set(vocabulary.end_token_ids)
    compiler = GrammarCompiler(tokenizer, vocab_size, end_ids, set())
    state, output, rng = compiler.compile(OutputConstraint({"const": value})), b"", random.Random(0)
    while True:
        mask = state.compute_bitmask()
        allowed = [i for i in range(vocab_size) if mask[i // 8] >> i % 8 & 1]
        if (token_id := rng.choice(allowed)) in end_ids:
            break
        state = state.advance(token_id)
        output += tokenizer.detokenize_continuation(token_id, False)
    assert json.loads(output) == value


def prepare_request(folder, prompt, **keys):
    """Return the engine's request, for a model with a tiny SentencePiece vocabulary."""
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        "a",
        "b",
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
    ]
    keys |= {"ggml.model": "llama", "ggml.tokens": tokens, "ggml.add_space_prefix": False}
    path = write_dense_gguf(folder / "m.gguf", 0.01, **{f"tokenizer.{k}": keys[k] for k in keys})
    processor = InputProcessor(make_config(path), len(tokens))
    return next(processor.process([prompt], processor.make_sampling_params()))[1]


@pytest.mark.parametrize(
    ("opening", "adds_bos", "expected"),
    [("", True, [1, 3]), ("{{ bos_token }}", True, [1, 3]), ("", False, [3])],
)
def test_a_chat_has_one_bos_if_the_file_asks_for_it(tmp_path, opening, adds_bos, expected):
    keys = {"chat_template": opening + "{{ messages[0].content }}", "ggml.add_bos_token": adds_bos}
    chat = ChatPrompt([{"role": "user", "content": "a"}])
    assert prepare_request(tmp_path, chat, **keys).prompt_token_ids == expected


def test_a_gap_is_filled_between_the_files_own_tokens(tmp_path):
    assert prepare_request(tmp_path, FimPrompt("a", "b")).prompt_token_ids == [1, 5, 3, 6, 4, 7]


@pytest.mark.parametrize("name", [None, "default"])
def test_an_early_llama_3_file_gets_its_pre_tokenizer(llama_cpp_source, tmp_path, name):
    source = llama_cpp_source / "models/ggml-vocab-llama-bpe.gguf"
    with source.open("rb") as file:
        metadata = read_header(file, source.stat().st_size, keep_vocabulary=True).metadata
    keys = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.")}
    embeddings = {"token_embd.weight": np.zeros((len(keys["tokenizer.ggml.tokens"]), 32), "f2")}
    path = write_tiny_gguf(tmp_path / "m.gguf", keys | {"tokenizer.ggml.pre": name}, embeddings)
    checkpoint = open_checkpoint(path)
    assert checkpoint.unsupported_reason is None
    assert "--override-kv tokenizer.ggml.pre=str:llama-bpe" in checkpoint.warnings[0]
    assert checkpoint.tokenizer().encode("Hello, y'all! 3333").ids == [
        *(128000, 9906, 11, 379, 65948, 0, 220, 8765, 18)
    ]


def write_kimi_tokenizer(folder, bpe):
    """Write Moonshot's two files, and return the same tokenizer in the library that it uses."""
    import tiktoken

    visible = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    hidden = [byte for byte in range(256) if chr(byte) not in visible]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)[1:]
    words = [x.translate(dict(enumerate(hidden, 256))).encode("latin-1") for x in tokens]
    ranks = {word: rank for rank, word in enumerate(words)}
    lines = [f"{base64.b64encode(word).decode()} {rank}\n" for word, rank in ranks.items()]
    added = {"<|im_end|>": len(ranks) + 2, "<think>": len(ranks) + 22}
    entries = {i: {"content": text, "special": "|" in text} for text, i in added.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": entries}
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 4096)
    sizes |= dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 4)
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k2"} | sizes))

    upper, lower = (
        rf"[{x}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for x in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    lead, ending = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    pattern = rf"[\p{{Han}}]+|{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|"
    pattern += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)


def test_kimis_tiktoken_file_encodes_as_tiktoken_does(unsplit_bpe, tmp_path):
    reference = write_kimi_tokenizer(tmp_path, unsplit_bpe)
    tokenizer = open_checkpoint(tmp_path).tokenizer()
    for text in make_texts(500, ["<|im_end|>", "<think>"]):
        token_ids = tokenizer.encode(text).ids
        assert token_ids == reference.encode(text, allowed_special="all"), text
        assert tokenizer.decode(token_ids) == text.replace("<|im_end|>", "")


@pytest.mark.parametrize("kept", [slice(100), slice(1, None)])
def test_a_tiktoken_file_that_lacks_tokens_is_damaged(unsplit_bpe, tmp_path, kept):
    write_kimi_tokenizer(tmp_path, unsplit_bpe)
    path = tmp_path / "tiktoken.model"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))
    with pytest.raises(InputError, match=r"tiktoken\.model is damaged"):
        open_checkpoint(tmp_path).tokenizer()
