from collectors.prometheus.kept_runs import KeptRuns
from schemas.events import Binding, Bindings, Timed

POD = Binding("ml/train-0", ("c",), "train", "ml", pod="train-0")


def renamed(kept, *bindings):
    return kept.renamed([Timed(0, Bindings("n1", bindings))])[0].event.bindings


def test_a_gpu_keeps_its_run_across_restarts_until_it_is_free():
    first = KeptRuns({"a": "n1/a@10", "b": "n1/b@20"})
    before = (POD, Binding("n1/a@10", ("a",)), Binding("n1/b@20", ("b",)))
    assert renamed(first, Binding("n1/a@99", ("a", "b")), POD) == before

    second = KeptRuns(first.runs)
    assert renamed(second, Binding("n1/a", ("a",)), Binding("n1/b", ("b",)), POD) == before
    assert renamed(second, Binding("n1/a@200", ("a",))) == (Binding("n1/a@10", ("a",)),)
    for run in "n1/b", "n1/b@300":
        assert renamed(second, Binding(run, ("b",))) == (Binding(run, ("b",)),)
