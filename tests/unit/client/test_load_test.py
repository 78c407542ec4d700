from itertools import islice

from berth.client.load_test import RequestResult, build_request_bodies, generate_prompts, summarize


def test_summary_counts_only_successful_requests():
    results = [
        RequestResult(n, [n / 10, n / 10 + 0.02], {"completion_tokens": 5}) for n in (1, 2, 3)
    ]
    report = summarize([*results, RequestResult(9, error="lost")], seconds=3)
    assert (report["output_tokens_per_second"], report["requests_per_second"]) == (5, 1)
    assert report["request_ms"] == {
        "mean": 2000,
        "p50": 2000,
        "p90": 2800,
        "p99": 2980,
        "max": 3000,
    }
    assert round(report["between_tokens_ms"]["p50"]) == 20
    assert report["errors"] == {"lost": 1}


def test_seed_makes_prompts_repeatable():
    first, second = (list(islice(generate_prompts(8, seed=1), 3)) for _ in range(2))
    assert first == second and len(set(first)) == 3


def test_requests_cycle_through_beam_widths():
    bodies = build_request_bodies("m", iter("abc"), 4, [1, 3], chat=False, ignore_eos=False)
    assert [body.get("num_beams") for body in bodies] == [None, 3, None]
