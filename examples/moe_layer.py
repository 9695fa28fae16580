"""A mixture-of-experts layer, captured in a graph once and replayed with new routing.

Without a GPU there are no graphs, so the layer is called directly. JITGEMM_EMULATE=gfx942 runs it on the AMD kernels.
"""

import torch
import torch.nn.functional as F

import jitgemm

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 6, 256, 192, 8, 2


class MoeLayer:
    def __init__(self, router, gate_up, down):
        self.router = router
        self.w_gate_up, self.gate_up_scale = jitgemm.quantize(gate_up, "block")
        self.w_down, self.down_scale = jitgemm.quantize(down, "block")

    def __call__(self, x):
        topk_weights, topk_ids = select_experts(x, self.router)
        result = jitgemm.fused_moe(
            x, self.w_gate_up, self.w_down, self.gate_up_scale, self.down_scale, topk_weights, topk_ids
        )
        return result, topk_ids


def select_experts(x, router):
    scores, topk_ids = F.linear(x, router).topk(TOP_K)
    return scores.softmax(-1), topk_ids


def compute_unquantized(x, router, gate_up, down):
    topk_weights, topk_ids = select_experts(x, router)
    gate, up = torch.einsum("tk,tsnk->tsn", x.float(), gate_up[topk_ids].float()).chunk(2, dim=-1)
    return torch.einsum("tsk,tsnk,ts->tn", F.silu(gate) * up, down[topk_ids].float(), topk_weights.float())


def capture_layer(layer, x):
    """Return a function that runs the layer on the current contents of `x`."""
    if not x.is_cuda:
        return lambda: layer(x)
    layer(x)  # loads the kernels, which must not happen during capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = layer(x)

    def replay_graph():
        graph.replay()
        return outputs

    return replay_graph


def main(device):
    def make_random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    torch.manual_seed(0)
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    weights = [make_random(*shape) / shape[-1] ** 0.5 for shape in shapes]
    layer, x = (
        MoeLayer(*weights),
        make_random(TOKENS, HIDDEN),
    )  # both must outlive the graph, which holds only addresses
    run_layer = capture_layer(layer, x)

    for _ in range(3):
        x.copy_(make_random(TOKENS, HIDDEN))
        result, topk_ids = run_layer()
        expected = compute_unquantized(x, *weights)
        max_row_error = ((result - expected).norm(dim=1) / expected.norm(dim=1)).max()
        row_counts = topk_ids.flatten().bincount(minlength=EXPERTS).tolist()
        print(f"Rows per expert: {row_counts}. The worst token is {max_row_error:.1%} off the unquantized layer.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
