"""The speed benchmark's harness, on a tiny run. No test judges a time."""

import re
import tomllib

import pytest

from benchmarks import limits, results, servers
from benchmarks.cases import Case
from benchmarks.comparison import Comparison
from benchmarks.workloads import Workload
from tests.support.llamacpp import real_server


def test_a_comparison_records_a_row_and_resumes_after_it(
    smollm, smollm_gguf, tmp_path, monkeypatch
):
    monkeypatch.setattr(Case, "write_gguf", lambda *_: smollm_gguf)
    monkeypatch.setattr(limits, "_READ_BYTES", 2**22)
    case = Case("tiny", "135M", "F16", workloads=(Workload("1 client", 1, 4, 2),))
    peer = servers.Peer("peer", (real_server(),), ("-fa off",), "1.0")
    contenders, path = servers.Contenders(smollm, 1, avx2=False), tmp_path / "results.toml"
    comparison = Comparison(contenders, [peer], 2, path, tmp_path / "trials.json", resumes=True)
    comparison.run(case)

    table = tomllib.loads(path.read_text())["tables"]["tiny"]
    assert (table["peers"], table["threads"], table["pairs"]) == (["peer 1.0"], 1, 2)
    ((title, label, *figures),) = table["rows"]
    assert (title, label) == ("135M, F16, 1 client", "peer `-fa off`")
    forms = [re.sub(r"[\d.]+", "N", figure) for figure in figures]
    assert forms == ["N tokens/s", "N tokens/s", "Nx (N to N)", "N% of N GB/s"]

    monkeypatch.setattr(servers, "run_server", lambda _: pytest.fail("A row was measured again."))
    comparison.run(case)


def test_a_table_never_mixes_machines(tmp_path):
    (path := tmp_path / "results.toml").write_text("# A note.\n[tables.other]\nrows = [['x']]\n")
    first, second = (results.Table(path, "t", ["Row", "Rate"], {"cpu": cpu}) for cpu in "AB")
    for cells in (["a", "1"], ["b", "2"], ["a", "3"]):
        first.write_row(cells)
    assert tomllib.loads(path.read_text())["tables"]["t"]["rows"] == [["a", "3"], ["b", "2"]]

    assert not second.has_row("a")
    second.write_row(["b", "4"])
    tables = tomllib.loads(path.read_text())["tables"]
    assert (tables["t"]["cpu"], tables["t"]["rows"]) == ("B", [["b", "4"]])
    assert tables["other"] == {"rows": [["x"]]} and path.read_text().startswith("# A note.")


def test_a_token_of_a_tied_model_needs_each_weight_once(smollm_gguf):
    cost = limits.TokenCost.read(smollm_gguf)
    assert cost.head_multiply_adds == 49152 * 576
    assert cost.head_multiply_adds + cost.layer_multiply_adds == pytest.approx(134.5e6, rel=1e-3)
    assert cost.weight_bytes == pytest.approx(2 * 134.5e6, rel=1e-3)
