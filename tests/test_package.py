"""The public surface, which is a promise, and the quickstart."""

import importlib.metadata
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import treetensor as tt
from tests.surface import surface

RELEASED = {
    tt: """NAMESPACE FormatError PlateError StructureError tree_map tree_map_with_path tree_flatten
        tree_unflatten tree_leaves tree_structure tree_paths is_plated is_distribution tree_at
        partition combine stack cat unstack tree_index tree_where tree_to tree_detach
        tree_zeros_like apply_updates tree_sum tree_dot tree_norm tree_allclose register_node
        register_dataclass TensorStruct TensorWrapper field pad flatten_params Packer
        register_distribution Plate tag untag plates_of Plated vmap loop deterministic
        make_left_broadcastable reduce stochastic MultiFrameTensor sample Draw expectation
        marginalize marginals magic_box Dice save load to_json from_json chain observe take
        most_likely posterior_sample constrain unconstrain to_xarray from_xarray rename merge_plates
        segment_sum scan""",
    tt.func: """grad grad_and_value vmap jacrev jacfwd hessian jvp vjp scan pure checkpoint cond
        while_loop switch jit custom_jvp custom_vjp custom_root""",
    tt.optim: """Optimizer sgd adam adamw clip_by_norm chain accumulate add_decayed_weights
        cosine_schedule from_torch join_schedules linear_schedule lion momentum muon partition
        scale_by_adam scale_by_lr skip_nonfinite""",
    tt.random: "key fold_in split uniform normal bernoulli seeded randint permutation categorical",
    tt.estimators: """Estimator Pathwise ScoreFunction LeaveOneOut Enumerate UnorderedSet DisARM
        GumbelSoftmax Rebar Relax RaoBlackwell Vimco""",
    tt.distributed: "all_reduce broadcast all_gather shard once",
}
# The default of these was (), which could give a wrong number. CHANGELOG.md has the upgrade step.
NOW_ASKED_FOR = {
    **dict.fromkeys(["treetensor.chain", "treetensor.sample"], "plates"),
    **dict.fromkeys(["treetensor.tree_dot", "treetensor.tree_norm", "treetensor.tree_sum"], "keep"),
}


@pytest.mark.parametrize("module", RELEASED, ids=lambda module: module.__name__)
def test_the_exports_are_the_released_names(module):
    assert sorted(module.__all__) == sorted(RELEASED[module].split())


def test_every_released_name_and_argument_is_still_there():
    released = json.loads(Path(__file__).with_name("released_surface.json").read_text("utf-8"))
    today = surface(RELEASED)
    assert released.keys() - today.keys() == set()
    for name, before in released.items():
        if name in NOW_ASKED_FOR:
            parameter = NOW_ASKED_FOR[name]
            before = [re.sub(rf"^({parameter} .*) = \(\)$", r"\1 = None", x) for x in before]
        if name == "treetensor.tree_at":  # `value` has gained a default, as `fn=` may replace it
            before = [f"{x} = Ellipsis" if x.startswith("value ") else x for x in before]
        if name.startswith("treetensor.optim.Optimizer.") and not before:
            continue  # properties that gave functions, and are methods
        added = [parameter for parameter in today[name] if parameter not in before]
        assert [parameter for parameter in today[name] if parameter in before] == before, name
        # A new argument has a default, and does not shift those that are passed by position.
        assert all(" = " in parameter for parameter in added), name
        positional = [parameter for parameter in before if "positional" in parameter]
        assert today[name][: len(positional)] == positional, name


def test_the_version_is_the_installed_one():
    assert tt.__version__ == importlib.metadata.version("torch-treetensor")


def test_the_import_pulls_in_no_extra_and_no_compiler():
    code = "import sys, treetensor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"torch._dynamo", "treescope", "scipy", "sklearn", "matplotlib", "pyro", "tensordict"}
    assert heavy.isdisjoint(loaded)


def test_the_hooks_for_torchs_control_flow_wait_for_the_first_struct():
    code = """
import sys, torch, treetensor as tt
def hooks(): return [x for x in sys.meta_path if "treetensor" in type(x).__module__]
assert not hooks()
s = tt.TensorStruct({"a": torch.ones(2)})
assert torch.cond(torch.tensor(True), lambda s: s * 2, lambda s: s * 3, (s,))["a"].sum() == 4
assert not hooks()
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.slow
def test_the_quickstart_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(Path(__file__).parent.parent / "notebooks" / "quickstart.py"))
    assert found["accuracy"] >= 0.95
    assert found["vae_curve"][-20:].mean() < 0.55 * found["vae_curve"][0]
    assert (tmp_path / "outputs" / "quickstart.png").stat().st_size > 0
