"""Mapped functions, indexing and modules, against a loop."""

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

import treetensor as tt
from tests.plates.oracle import F64, arg, assert_agrees

SIZES = {"a": 3, "b": 3, "u": 1}
EYE = torch.eye(3, dtype=F64)
# torch's hints on speed: it loops where it has no batching rule, and copies a strided table.
pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore:torch.searchsorted.*non-contiguous"
)

# Expressions in two 3 by 3 matrices x and y, and a vector i of three indices.
EXPRESSIONS = """
x @ y; x[0] @ y; x @ y[0]; x[0] @ y[1]; x.mm(y); torch.addmm(x, x, y); torch.mv(x, y[0])
torch.dot(x[0], y[0]); torch.outer(x[0], y[0]); torch.kron(x, y); torch.inner(x, y)
torch.einsum("ij,kj->ik", x, y); torch.tensordot(x, y, 1); torch.bmm(x[None], y[None])
torch.cdist(x, y); linalg.cross(x, y); linalg.solve(x + 3 * EYE, y); torch.lerp(x, y, 0.3)
torch.cat([x, y]); torch.cat([x, y], -1); torch.stack([x, y], -1); torch.hstack([x, y])
torch.block_diag(x, y); torch.broadcast_tensors(x[0], y); torch.meshgrid(x[0], y[0], indexing="ij")
torch.where(x > y, x, y); x.where(y > 0.5, 0.0); x.masked_fill(y > 0.5, -1.0); torch.hypot(x, y)
torch.addcmul(x, x, y, value=2); torch.add(x, y, alpha=2); torch.add(x, other=y); x.clamp(max=y)
torch.div(x, y, rounding_mode="trunc"); x.fmod(y); x.expand_as(y) + y; x.type_as(y) * y
x.T; x.mT; x.t(); x.H; x.real; x.data; x.transpose(0, -1); x.permute(1, 0); x.movedim(0, -1)
x.reshape(-1); x.view(9); x.contiguous().view(1, -1); x.flatten(); x.unflatten(0, (1, 3))
x.unsqueeze(-1); x[None].squeeze(); x[:1].squeeze(0); x.expand(2, 3, 3); x.repeat(2, 1); x.tile(2)
x.repeat_interleave(2, 0); x.narrow(-1, 1, 2); x.select(0, 1); x.unfold(0, 2, 1); x.rot90()
x.split(2); x.chunk(3, -1); x.unbind(-1); x.tensor_split(2); list(x); list(reversed(x))
x.diag(); x.diagonal(); x.trace(); x.tril(); x.triu(1); torch.diag_embed(x); x.diff(); x.topk(2)
x.clone(); x.to(torch.float32); x.to("cpu"); x.new_ones(2); torch.full_like(x, 2); x.nan_to_num()
x * x.numel(); x * len(x); x * x.size(0) * x.dim(); x * x.ndimension(); x.view(x.size())
linalg.inv(x + 3 * EYE); linalg.det(x); linalg.slogdet(x); linalg.cholesky(x @ x.T + EYE)
linalg.eigvalsh(x + x.T); linalg.svdvals(x); linalg.matrix_norm(x); linalg.matrix_exp(x)
linalg.norm(x); linalg.matrix_power(x, 2); torch.cov(x); torch.trapezoid(x); torch.special.ndtr(x)
torch.fft.rfft(x); torch.fft.fft2(x).imag; torch.complex(x, y).abs(); x * 1j
x[1]; x[-1, 1]; x[:, 1:]; x[..., 0]; x[None, ..., None]; x[::2]; x[[2, 0]]; x[[0, 1], [2, 2]]
x[EYE > 0]; x[torch.tensor([True, False, True])]; x[:, torch.tensor([[0], [2]])]; x[()]; x[True]
x[i]; x[i[0]]; x[:, i]; x[i, i]; x[i[0], i[1]]; x[..., i[0]]; x[i[:, None], i]; x[0][i[0]]
x[y[0] == y[0].max()]; (x == x.max()).nonzero(); x.masked_select(y > 0); x.detach().unique()
x.gather(1, i[:, None]); x.index_select(0, i); x.take_along_dim(i[None], 0); x.index_add(0, i, y)
x.scatter(1, i[:, None], 2.0); x.scatter_add(0, i[None], y[:1])
F.smooth_l1_loss(x, y); torch.searchsorted(x[0].cumsum(0), y)
F.one_hot(i, 3); F.embedding(i, x); F.cross_entropy(x, i); F.nll_loss(x, i, reduction="none")
F.linear(x, y, y[0]); F.mse_loss(x, y); F.binary_cross_entropy_with_logits(x, y); F.huber_loss(x, y)
F.kl_div(x, y, reduction="sum"); F.cosine_similarity(x, y); F.gaussian_nll_loss(x, y, x)
F.layer_norm(x, (3,), y[0]); F.pad(x, (1, 0)); F.conv1d(x, y[None]); F.max_pool1d(x, 2); F.mish(x)
F.interpolate(x[None], scale_factor=2.0); F.scaled_dot_product_attention(x, y, y); F.glu(x[:, :2])
F.relu(x - 0.5, inplace=True); F.gelu(x, approximate="tanh"); F.dropout(x, training=False)
"""
TABLE = [text.strip() for line in EXPRESSIONS.strip().splitlines() for text in line.split(";")]
# For x, y and i: the plates with an axis, and those along which the value is constant.
LAYOUTS = [
    [("a", ""), ("b", ""), ("ba", "")],
    [("u", ""), ("", ""), ("u", "")],
    [("", "a"), ("ua", "b"), ("b", "")],
    [("", ""), ("a", ""), ("a", "")],
]


@pytest.mark.parametrize("text", TABLE)
def test_expression(text):
    used = [name for name in "xyi" if name in compile(text, "", "eval").co_names]
    fn = eval(f"lambda {', '.join(used)}: {text}", globals() | {"linalg": linalg, "F": F})
    for layout in LAYOUTS:
        args = [
            arg(SIZES, names, *(((3,), torch.int64) if name == "i" else ((3, 3), F64)), constant)
            for name, (names, constant) in zip("xyi", layout)
            if name in used
        ]
        if any(x.names or x.constant for x in args):
            assert_agrees(fn, args, SIZES)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: torch.where(x > 0.5, x, y),
        lambda x, y: torch.stack([x[0], y]),
        lambda x, y: torch.addcmul(x, x, y),
        lambda x, y: torch.hypot(x, y),
        lambda x, y: torch.max(x, y),
        lambda x, y: x.clamp(min=y),
        lambda x, y: x.lerp(x * 2, y),
        lambda x, y: torch.addcdiv(x, x, y),
        lambda x, y: x.masked_fill(x > 0.5, y),
    ],
)
def test_a_wide_scalar_does_not_widen_a_vector(fn):
    assert_agrees(fn, [arg(SIZES, "a", (3,), torch.float32), arg(SIZES, "b")], SIZES)


class Residual(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out


MODULES = {
    "linear": (lambda: nn.Linear(3, 3), (3,)),
    "residual": (lambda: Residual(3, 3), (3,)),
    "mlp": (lambda: nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)), (3,)),
    "conv1d": (lambda: nn.Conv1d(3, 3, 2), (3, 3)),
    "conv2d": (lambda: nn.Conv2d(3, 3, 2, padding=1, padding_mode="reflect"), (3, 3, 3)),
    "conv_transpose": (lambda: nn.ConvTranspose2d(3, 2, 2), (1, 3, 3, 3)),
    "pool": (lambda: nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)), (3, 4, 4)),
    "flatten": (lambda: nn.Sequential(nn.Flatten(), nn.Softmax(-1)), (3, 3, 3)),
    "layer_norm": (lambda: nn.LayerNorm(3), (3,)),
    "rms_norm": (lambda: nn.RMSNorm(3), (3,)),
    "group_norm": (lambda: nn.GroupNorm(1, 3), (3, 3, 3)),
    "instance_norm": (lambda: nn.InstanceNorm1d(3), (3, 3)),
    "batch_norm_eval": (lambda: nn.BatchNorm1d(3).eval(), (3, 3)),
    "batch_norm": (lambda: nn.BatchNorm1d(3, track_running_stats=False), (3, 3)),
    "prelu": (lambda: nn.PReLU(3), (3, 3)),
    "hardtanh": (
        lambda: nn.Sequential(nn.Linear(3, 3), nn.Hardtanh(inplace=True)),
        (3,),
    ),
    "gru_cell": (lambda: nn.GRUCell(3, 3), (3,)),
    "lstm_cell": (lambda: nn.LSTMCell(3, 3), (3,)),
    "gru": (lambda: nn.GRU(3, 3), (3, 3)),
    "lstm": (lambda: nn.LSTM(3, 3), (3, 3)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), (3, 3, 4)),
    "encoder_eval": (lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval(), (3, 4)),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(("names", "constant"), [("ba", ""), ("u", ""), ("a", "b")])
def test_module(name, names, constant):
    make, shape = MODULES[name]
    module, x = make().double(), arg(SIZES, names, shape, constant=constant)
    assert_agrees(module, [x], SIZES, parameters=module.parameters())


def test_a_module_with_plated_parameters():
    layer = nn.Linear(3, 3)

    def apply(weight, bias, x):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    args = [arg(SIZES, "a", (3, 3)), arg(SIZES, "a", (3,)), arg(SIZES, "b", (3,))]
    assert_agrees(apply, args, SIZES, tt.vmap(apply))


@pytest.mark.parametrize("module", [nn.ReLU, nn.Hardtanh, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Mish])
def test_an_in_place_module_leaves_its_input_alone(module):
    data = torch.tensor([[-2.0, 3.0]] * 3)
    assert torch.equal(tt.untag(module(inplace=True)(tt.tag(data, "a"))), module()(data))
    assert data.tolist() == [[-2.0, 3.0]] * 3


RANDOM = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "bernoulli": torch.bernoulli,
    "poisson": torch.poisson,
    "normal": lambda x: torch.normal(x, 1.0),
    "normal_of_two": lambda x: torch.normal(torch.zeros(64), x),
    "multinomial": lambda x: x.multinomial(64),
    "dropout": nn.Dropout(),
    "dropout_in_place": nn.Dropout(inplace=True),
    "gumbel_softmax": F.gumbel_softmax,
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize(("names", "constant"), [("ab", ""), ("a", "b"), ("", "a"), ("u", "")])
def test_random_functions_draw_anew_for_each_element(name, names, constant):
    x = arg(SIZES, names, (64,), constant=constant)
    x = x._replace(data=torch.full(x.data.shape, 0.5))
    rows = tt.untag(RANDOM[name](x.plated(SIZES))).reshape(-1, 64)
    assert len(rows.unique(dim=0)) == len(rows) == 3 ** len((names + constant).strip("u"))
    assert len(rows[0].unique()) > 1
    assert (x.data == 0.5).all()
