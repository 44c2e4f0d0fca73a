"""Answers recorded from Paddle's sharding rules, and how to put the same questions to ours.

A case is a dict: `rule`, `direction` (forward, reverse or grad), `mesh`, `attrs`, `inputs` and, in reverse, `outputs`;
then either `error` or `want_inputs` and `want_outputs`. A test that knows better edits a case before it compares.
"""

import gzip
import json
from pathlib import Path

import toolkit as tk

FOLDER = Path(__file__).parents[1] / "data" / "paddle_rules"


def load_cases(name, rule=None, direction=None):
    """Fresh copies of the cases in `data/paddle_rules/<name>.jsonl.gz`, or of those for one rule or direction."""
    with gzip.open(FOLDER / f"{name}.jsonl.gz", "rt") as lines:
        cases = [json.loads(line) for line in lines]
    chosen = [case for case in cases if rule in (None, case["rule"]) and direction in (None, case["direction"])]
    assert chosen, f"{name} has no cases for rule {rule} and direction {direction}"
    return chosen


def specs_of(case, side="inputs"):
    """The case's `inputs` or `outputs` as Specs. A tensor that a test has replaced with None stays None."""
    mesh = tk.Mesh({f"dim{dim}": size for dim, size in enumerate(case["mesh"])})
    return [
        tensor and tk.sharding.Spec(tensor["shape"], mesh, tensor["dims_mapping"], tensor.get("partial", ()))
        for tensor in case[side]
    ]


def ask(case, rule=None, **attrs):
    """Our answer to a case. `rule` is our name for its rule, and `attrs` add to or replace its attributes."""
    ours, attrs = tk.rule(rule or case["rule"]), case["attrs"] | attrs
    if case["direction"] == "reverse":
        return ours.reverse(specs_of(case), specs_of(case, "outputs"), **attrs)
    return getattr(ours, case["direction"])(*specs_of(case), **attrs)


def as_recorded(specs):
    """Specs in the form of `want_inputs` and `want_outputs`."""
    return [spec and {"dims_mapping": spec.dims_mapping, "partial": list(spec.partial)} for spec in specs]


def assert_matches_paddle(case, answer):
    """`answer` is Paddle's. Where Paddle raises, it places every input that was given."""
    inputs, outputs = answer
    if case.get("error"):
        assert [spec and spec.shape for spec in inputs] == [spec and spec.shape for spec in specs_of(case)], case
    else:
        assert as_recorded(inputs) == case["want_inputs"], case
        assert as_recorded(outputs) == case["want_outputs"], case
