"""Times Berth and its peers in alternation, and records the tables. Run nothing else meanwhile."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks import beams, limits, peers, resident_memory, results, servers, speculation
from benchmarks.cases import CASES
from benchmarks.comparison import Comparison
from benchmarks.workloads import download_model
from berth.hardware.cpu import probe_cpu

# OpenVINO defaults to bfloat16 on a CPU that has it, which is not always faster.
_OPENVINO_FLAGS = ("", "INFERENCE_PRECISION_HINT=f32")


def _record(table: results.Table, rows: Iterable[list[str]]) -> None:
    for cells in rows:
        table.write_row(cells)
        print(f"| {' | '.join(cells)} |", flush=True)


def _run_beams(run: Comparison) -> None:
    peer = f"CTranslate2 {version('ctranslate2')}"
    rows = beams.compare_with_ctranslate2(run.contenders, run.pairs, run.trials_path, peer)
    _record(run.open_table("beams", beams.PEER_COLUMNS, [peer]), rows)


def _run_widths(run: Comparison) -> None:
    rows = beams.compare_widths(run.contenders, run.pairs)
    _record(run.open_table("hybrid-beams", beams.WIDTH_COLUMNS, []), rows)


def _run_speculation(run: Comparison, compare=speculation.compare) -> None:
    rows = compare(run.contenders, run.pairs)
    _record(run.open_table("speculation", speculation.COLUMNS, []), rows)


def _run_memory(run: Comparison) -> None:
    table = replace(run, pairs=0).open_table("resident-memory", resident_memory.COLUMNS, [])
    _record(table, resident_memory.measure(run.contenders))


def _run_openvino(run: Comparison, python: Path) -> None:
    """OpenVINO has a table of its own, since it reads few models and converts the weights."""
    command = (python.absolute(), Path(__file__).with_name("openvino_server.py"))
    peer = servers.Peer("OpenVINO GenAI", command, _OPENVINO_FLAGS, peers.read_version(command))
    for name in ("1b-q4", "1b-q8"):
        case = replace(CASES[name], table="openvino", precisions=("stored",))
        replace(run, peers=[peer]).run(case)


def _print_limits(run: Comparison) -> None:
    threads, instruction_set = run.contenders.threads, run.contenders.instruction_set
    print(f"Memory reads at {limits.measure_memory_rate(threads) / 1e9:.1f} GB/s.")
    if rate := limits.measure_multiply_add_rate(threads, instruction_set):
        print(f"With {instruction_set}, the int8 peak is {rate / 1e9:,.0f} GMAC/s.")


_PARTS: dict[str, Callable[[Comparison], None]] = {
    **{name: partial(Comparison.run, case=case) for name, case in CASES.items()},
    "beams": _run_beams,
    "widths": _run_widths,
    "speculation": _run_speculation,
    "draft": partial(_run_speculation, compare=speculation.compare_draft_model),
    "memory": _run_memory,
    "limits": _print_limits,
}
_TABLES = {
    table: [name for name, case in CASES.items() if case.table == table]
    for table in dict.fromkeys(case.table for case in CASES.values())
}


def _split_assignment(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} must start with a peer's name and '='.")
    return name, value


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=[*_TABLES, *_PARTS], default=list(_PARTS))
    add("--pairs", type=int, default=5)
    add("--threads", type=int, default=probe_cpu().cores)
    add("--results", type=Path, default=results.PUBLISHED, help="the file to write the rows in")
    add("--resume", action="store_true", help="skip the peers' rows that the file already has")
    add("--openvino", type=Path, metavar="PYTHON", help="an interpreter that has openvino-genai")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--avx2", action="store_true", help="hold every server to AVX2")
    group.add_argument("--no-avx2", action="store_true", help="leave out the rows for AVX2")
    for flag, value, text in [
        ("--peer", "PROGRAM", "another server that has llama-server's options and API"),
        ("--peer-avx2", "PROGRAM", "the peer's build for AVX2"),
        ("--peer-flags", "FLAGS", "the sets of flags to try, with commas between the sets"),
        ("--peer-version", "TEXT", "the version to record, in place of what --version prints"),
    ]:
        metavar = f"NAME={value}"
        add(flag, action="append", default=[], type=_split_assignment, metavar=metavar, help=text)
    options = parser.parse_args()
    if options.openvino and options.avx2:
        parser.error("OpenVINO cannot be held to AVX2. Leave out --openvino or --avx2.")
    names = {servers.LLAMA_CPP, *dict(options.peer)}
    for name, _ in options.peer_avx2 + options.peer_flags + options.peer_version:
        if name not in names:
            parser.error(f"No peer is called {name}. Add it with --peer {name}=PROGRAM.")
    return options


def _list_peers(options: argparse.Namespace, avx2: bool) -> list[servers.Peer]:
    programs = dict(options.peer_avx2 if avx2 else options.peer)
    found = []
    for name in dict.fromkeys([servers.LLAMA_CPP, *dict(options.peer)]):
        flags, version = (
            dict(options.peer_flags).get(name, ""),
            dict(options.peer_version).get(name),
        )
        if name == servers.LLAMA_CPP:
            flags = flags or servers.LLAMA_CPP_FLAGS
            if name not in programs:
                programs[name] = peers.llama_server(avx2)
                version = version or f"from {peers.LLAMA_PACKAGE}"
        elif name not in programs:
            sys.exit(f"{name} has no AVX2 build. Add --peer-avx2 {name}=PROGRAM, or --no-avx2.")
        command, flag_sets = (
            (Path(programs[name]).absolute(),),
            tuple(map(str.strip, flags.split(","))),
        )
        found.append(servers.Peer(name, command, flag_sets, version or peers.read_version(command)))
    return found


def main() -> None:
    options = _parse_options()
    names = list(dict.fromkeys(part for name in options.only for part in _TABLES.get(name, [name])))
    contenders = servers.Contenders(download_model(), options.threads, options.avx2)
    passes = [(contenders, names)]
    if contenders.instruction_set.startswith("avx") and contenders.instruction_set != "avx2":
        repeated = [name for name in names if name in CASES and CASES[name].has_avx2_rows]
        passes += [] if options.no_avx2 else [(replace(contenders, avx2=True), repeated)]

    peers.FOLDER.mkdir(parents=True, exist_ok=True)
    files, jobs = (options.results, peers.FOLDER / "trials.json"), []
    for each, parts in passes:
        others = _list_peers(options, each.avx2) if CASES.keys() & parts else []
        run = Comparison(each, others, options.pairs, *files, options.resume)
        jobs += [(name, _PARTS[name], run) for name in parts]
        if options.openvino and not each.avx2:
            jobs.append(("openvino", partial(_run_openvino, python=options.openvino), run))

    failed = []
    for name, part, run in jobs:
        try:
            part(run)
        except RuntimeError:  # A run is long, so the other parts go on.
            traceback.print_exc()
            failed.append(f"{name} ({run.contenders.instruction_set})")
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
