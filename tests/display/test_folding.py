"""The pictures, and how the hooks fit into treescope and IPython."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import treescope
from IPython.core.formatters import DisplayFormatter
from torch import distributions as D

import treetensor as tt
from tests.display.support import Page, folding, plain, unpacked


def test_plates_name_the_axes_of_a_picture():
    values = torch.randn(3, 1, 3, 3)
    (picture,) = folding(tt.tag(values, "model", "lone", "data")).pictures
    assert picture.labels == ["data: 3", "model: 3", "axis 0: 3"]
    np.testing.assert_array_equal(picture.values, values[:, 0].transpose(0, 1))


def test_a_large_array_shows_its_corner_and_says_so():
    values = torch.randn(500, 4)
    (picture,) = folding(tt.tag(values, "data")).pictures
    assert picture.labels == ["data: 64 of 500", "axis 0: 4"]
    np.testing.assert_array_equal(picture.values, values[:64])


def test_a_complex_array_has_two_pictures():
    values = torch.randn(9, dtype=torch.complex64).conj()
    real, imag = folding(tt.TensorStruct(values)).pictures
    np.testing.assert_array_equal(real.values + 1j * imag.values, values.resolve_conj().numpy())


def test_large_integers_do_not_wrap():
    (picture,) = folding(tt.TensorStruct(torch.arange(9) * 2**32)).pictures
    np.testing.assert_array_equal(picture.values, np.arange(9) * 2.0**32)


def test_a_table_stands_by_for_pages_without_scripts():
    struct = tt.TensorStruct({"a": torch.ones(9)})
    assert Page(struct._repr_html_()).text.endswith(plain(struct).text)
    assert plain(struct).tags == {"table", "tr", "td"}


def test_treescope_shows_a_node_once_within_its_own_trees():
    tree = {"batch": [tt.TensorStruct({"q": D.Normal(torch.zeros(9), 1.0)})]}
    page = unpacked(treescope.render_to_html(tree))
    assert page.text.count("TensorStruct") == 1
    assert "Rich HTML" not in page.text
    assert len(page.pictures) == 2


def test_the_hook_serves_treescopes_registry(monkeypatch):
    registry = treescope.type_registries.TREESCOPE_HANDLER_REGISTRY
    monkeypatch.setitem(registry, D.Distribution, tt.TensorStruct.__treescope_repr__)
    page = unpacked(treescope.render_to_html(D.Bernoulli(logits=tt.tag(torch.ones(9), "data"))))
    assert [picture.labels for picture in page.pictures] == [["data: 9"]]
    assert not hasattr(D.Distribution, "_repr_html_")
    assert not hasattr(D.Distribution, "__treescope_repr__")


def test_ipython_gets_html_for_a_node_and_none_for_its_class():
    x, formatter = tt.tag(torch.ones(9), "data"), DisplayFormatter()
    for node in (x, tt.TensorStruct(x), tt.MultiFrameTensor(x), tt.sample("z", D.Normal(x, 1))):
        shown, _ = formatter.format(node)
        assert set(shown) == {"text/plain", "text/html"}
        assert "Plated(" in shown["text/plain"]
        assert set(formatter.format(type(node))[0]) == {"text/plain"}


def test_treescope_is_not_imported_until_it_is_needed():
    code = "import sys, treetensor; sys.exit('treescope' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.cuda
def test_a_tensor_on_the_gpu():
    page = folding(tt.TensorStruct(torch.arange(9.0, device="cuda")))
    assert "@cuda:0" in page.text
    np.testing.assert_array_equal(page.pictures[0].values, np.arange(9))
