"""What is computed from the block's models is exact or raises, and the rest is left alone."""

import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import samebits
from samebits._core.bits import same_bits
from tiny_models import random_ids, tiny_model

IDS = torch.tensor([random_ids(17, seed) for seed in range(5)])


class Net(nn.Module):
    def __init__(self, middle=lambda h: h):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up, self.middle = nn.Embedding(211, 173), nn.Linear(173, 173), middle

    def compute_logits(self, ids):
        return self.middle(self.up(self.embed(ids))) @ self.embed.weight.T

    def forward(self, ids):
        return self.compute_logits(ids)


def is_invariant(function):
    return same_bits(function(IDS)[:1, :1], function(IDS[:1, :1]))


def test_every_way_to_compute_from_a_module_is_covered():
    net, head, inputs = Net(), nn.Linear(173, 40), torch.randn(211, 173)
    ways = {
        "another method": net.compute_logits,
        "a forward bound earlier": net.forward,
        "a head applied by hand": lambda ids: net.embed(ids) @ net.up.weight.T,
        "a weight alone": lambda ids: inputs[ids] @ net.up.weight.T,
        "a head that is not in the block": lambda ids: head(net.embed(ids)),
        "logprobs": lambda ids: net(ids).log_softmax(-1).exp().cumsum(-1),
    }
    assert not any(map(is_invariant, ways.values()))
    with samebits.invariant(net), ThreadPoolExecutor(1) as pool:
        assert [name for name, way in ways.items() if not is_invariant(way)] == []
        assert all(pool.map(is_invariant, ways.values()))
        assert not is_invariant(lambda ids: head(inputs[ids]))  # it owes nothing to the module


def test_a_thread_that_outlives_the_block_is_let_go():
    def modes():
        return torch.ones(2).exp(), torch.overrides._get_current_function_mode_stack()

    with ThreadPoolExecutor(1) as pool:
        with samebits.invariant(net := Net()):
            pool.submit(net, IDS).result()
            assert pool.submit(modes).result()[1]
        assert not pool.submit(modes).result()[1]


def test_one_block_takes_several_modules():
    first, second = Net(), Net(torch.tanh)
    with samebits.invariant(first, second):
        assert is_invariant(first) and is_invariant(second)
    with samebits.invariant(first):
        with samebits.invariant(second):
            pass
        assert is_invariant(first) and not is_invariant(second)


ACROSS_THE_BATCH = {
    "amax": lambda h: (h / h.abs().amax()).round(),
    "max": lambda h: h * h.flatten().max().reciprocal().clamp(min=1e-3),
    "mean": lambda h: h - h.mean(0),
    "std": lambda h: h / h.std((0, 1), keepdim=True).expand_as(h),
    "norm": lambda h: h / h.norm().item(),
    "softmax": lambda h: h.softmax(0),
    "nanmean": lambda h: torch.where(h > h.nanmean(), h, 0),
    "batch_norm": lambda h: nn.functional.batch_norm(h.mT, None, None, training=True).mT,
}


@pytest.mark.parametrize("op", ACROSS_THE_BATCH)
def test_a_statistic_of_the_batch_may_not_flow_back(op):
    net = Net(ACROSS_THE_BATCH[op])
    with samebits.invariant(net), pytest.raises(samebits.NotInvariantError) as caught:
        net(IDS)
    error = pickle.loads(pickle.dumps(caught.value))
    assert f"the op {op}" in error.op and error.module == "Net" and "strict=False" in str(error)
    with pytest.warns(RuntimeWarning, match=op), samebits.invariant(net, strict=False) as block:
        net(IDS)
    assert block.uncovered == (error.gap,)


BY_OTHER_MEANS = {
    "outlier columns": lambda h: h * (h.abs() > 2).flatten(0, 1).any(0),
    "a count": lambda h: h / (h > 0).sum(),
    "a percentile": lambda h: h / h.flatten().kthvalue(9).values,
    "a maximum of one long row": lambda h: h / h.reshape(1, -1).amax(-1),
    "flattened tokens": lambda h: (h.flatten(0, 1) / h.flatten().sort().values[0]).view(h.shape),
    "an einsum": lambda h: h - torch.einsum("btd->td", h),
    "a loss": lambda h: h * nn.functional.mse_loss(h, h * 0),
    "a norm": lambda h: nn.functional.layer_norm(h, h.shape),
    "a branch": lambda h: h * 2 if h.abs().max() > 2 else h,
    "the next row": lambda h: h + h.roll(1, 0),
    "the opposite row": lambda h: h + torch.flip(h, dims=[0]),
    "a capacity": lambda h: h * ((h > 0).cumsum(0) < 3),
    "a sum by a product": lambda h: h @ (h.flatten(0, 1).T @ h.flatten(0, 1)),
}


@pytest.mark.parametrize("means", BY_OTHER_MEANS)
def test_nor_may_one_that_no_usual_reduction_made(means):
    net = Net(BY_OTHER_MEANS[means])
    with samebits.invariant(net), pytest.raises(samebits.NotInvariantError, match="the batch"):
        net(IDS)


def test_the_same_ops_along_a_rows_own_axes_are_fine():
    with samebits.invariant(net := Net(lambda h: h.roll(1, -1).flip(2) * (h > 0).cumsum(dim=1))):
        assert is_invariant(net)


def test_an_axis_that_happens_to_have_the_batchs_size_is_not_taken_for_it():
    net = Net(lambda h: (torch.stack([h.tanh()] * len(IDS)) * h).amax(0) + torch.ones(1, 1, 173))
    with samebits.invariant(net):
        assert is_invariant(net)


def test_complex_arithmetic_does_not_follow_an_elements_place():
    def middle(h):
        z = torch.complex(h, h.tanh())
        return (z.square() / (z + 3)).real

    with samebits.invariant(net := Net(middle)):
        assert same_bits(net(IDS), torch.cat([net(column) for column in IDS.split(1, 1)], 1))


def test_nor_outside_the_module_unless_an_inner_block_allows_it():
    with samebits.invariant(net := Net()):
        logits = net(IDS)
        with pytest.raises(samebits.NotInvariantError, match="max across the batch"):
            logits - logits.max()
        with pytest.warns(RuntimeWarning), samebits.invariant(net, strict=False):
            assert (logits - logits.max()).max() == 0


def test_other_reductions_over_a_first_axis_are_fine():
    net = Net(lambda h: h + torch.stack([h.tanh(), h, -h / 3]).sum(0) * net.up.weight.abs().mean())
    with samebits.invariant(net):
        assert is_invariant(net)


@pytest.mark.parametrize("optimiser", ["SGD", "AdamW", "Adafactor", "Muon"])
def test_optimisers_take_stocks_step(optimiser):
    def stepped(net, gradients):
        weights = [net.embed.weight, net.up.weight]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        nn.utils.clip_grad_norm_(weights, 1.0)
        getattr(torch.optim, optimiser)(weights, lr=0.01, weight_decay=0.1).step()
        return weights

    with samebits.invariant(net := Net()):
        gradients = torch.autograd.grad(net(IDS).square().mean(), [net.embed.weight, net.up.weight])
        weights = stepped(net, gradients)
        assert is_invariant(net)
    assert all(map(same_bits, weights, stepped(Net(), gradients)))


def test_logging_saving_and_sampling_go_on_working():
    model, file, logged = tiny_model("llama"), io.BytesIO(), []
    torch.save(model, before := io.BytesIO())
    model.model.norm.register_forward_hook(
        lambda _, __, out: logged.append((out.abs().max().item(), out.detach().numpy().sum()))
    )
    with samebits.invariant(model):
        logits = model(IDS).logits.detach()
        statistics = logits.std(), logits.double().norm(), logits.quantile(0.9), logits.nanmean()
        assert f"{logits} {statistics[0]:.2f} {torch.stack(statistics).tolist()}" and logged
        assert torch.histc(logits).sum() == logits.numpy().size
        assert torch.linalg.svdvals(model.lm_head.weight).isfinite().all()
        assert torch.distributions.Categorical(logits=logits).entropy().isfinite().all()
        assert samebits.sample(logits[:, 0], 1, 0, top_p=0.9).shape == (5,)
        model.generate(IDS, max_new_tokens=2, do_sample=True, top_k=9, top_p=0.9, num_beams=2)
        torch.save({"logits": logits, **model.state_dict()}, file)
        assert same_bits(torch.load(io.BytesIO(file.getvalue()))["logits"], logits)
        loaded = torch.load(io.BytesIO(before.getvalue()), weights_only=False)
        torch.save(loaded, io.BytesIO())


def test_a_sum_too_long_for_the_kernel_is_still_right():
    with samebits.invariant(net := Net()):
        ones = net(IDS)[0, 0, 0].detach().mul(0).add(1).expand(2**12, 2**12)
        assert ones.sum() == 2**24 and ones.mean() == 1


@pytest.mark.parametrize("tracer", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "fx"])
def test_tracing_raises_or_gives_true_values(tracer):
    layer, x = nn.Linear(64, 8), torch.randn(9, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with samebits.invariant(layer), pytest.raises(samebits.NotInvariantError, match="tracing"):
            tracer(layer, x)
        with samebits.invariant(layer, strict=False) as block:
            traced = tracer(layer, x)
    assert block.uncovered and torch.allclose(traced(-x), layer(-x))


def test_a_scripted_function_runs_from_its_source():
    def gate(h):
        return h @ torch.ones(173, 173).triu()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        net = Net(torch.jit.script(gate))
    with samebits.invariant(net):
        assert is_invariant(net)


def test_torchs_own_transformer_layer_is_covered():
    net = Net(nn.TransformerEncoderLayer(173, 1, 64, batch_first=True).eval())
    with torch.no_grad():
        stock = net(IDS)
        with samebits.invariant(net):
            assert same_bits(net(IDS)[:1], net(IDS[:1]))
            torch.testing.assert_close(net(IDS), stock, atol=1e-4, rtol=0)


def test_a_mask_that_is_written_to_is_read_again():
    def twice(h):
        q, mask = h[:, None], torch.zeros(17, 17)
        first = nn.functional.scaled_dot_product_attention(q, q / 99, q, mask)
        mask[:, 3:] = -torch.inf
        return (first + nn.functional.scaled_dot_product_attention(q, q / 99, q, mask))[:, 0]

    stock = (net := Net(twice))(IDS)
    with samebits.invariant(net):
        torch.testing.assert_close(net(IDS), stock, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "sum", "mean", "std"])
def test_statistics_of_the_logits_in_fp64_are_covered_and_keep_their_precision(name):
    net = Net()

    def statistic(ids):
        return getattr(net(ids).double() / 3, name)(-1)

    assert not is_invariant(statistic)
    with samebits.invariant(net):
        assert is_invariant(statistic)
        logits, ours = net(IDS).double() / 3, statistic(IDS)
    torch.testing.assert_close(ours, getattr(logits, name)(-1), rtol=1e-13, atol=1e-13)
