"""A GRU (Cho et al., 2014) whose hidden state is reset at the start of each episode.

The equations are those of `torch.nn.GRU`, for an input x and a hidden state h:

```
r  = sigmoid(W_ir x + b_ir + W_hr h + b_hr)       reset gate
z  = sigmoid(W_iz x + b_iz + W_hz h + b_hz)       update gate
n  = tanh(W_in x + b_in + r * (W_hn h + b_hn))    candidate
h' = (1 − z) * n + z * h
```
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class GruStep(NamedTuple):
    """The result of a GRU step, with the intermediate values that its gradient needs.

    Attributes:
        next_state: h', of shape `[members, batch, hidden_size]`.
        previous_state: h.
        gates: r and z, concatenated along the last axis.
        hidden_candidate: `W_hn h + b_hn`.
        candidate: n.
    """

    next_state: Tensor
    previous_state: Tensor
    gates: Tensor
    hidden_candidate: Tensor
    candidate: Tensor


def compute_gru_step(
    input_gates: Tensor, hidden_state: Tensor, weight: Tensor, bias: Tensor
) -> GruStep:
    """Advance the GRU by one step.

    Args:
        input_gates: `[members, batch, 3 * hidden_size]` output of the input-to-hidden layer.
        hidden_state: `[members, batch, hidden_size]`.
        weight: `[members, hidden_size, 3 * hidden_size]` hidden-to-hidden weights.
        bias: `[members, 1, 3 * hidden_size]` hidden-to-hidden biases.

    Returns:
        The next hidden state and the intermediate values.
    """
    hidden_size = hidden_state.shape[-1]
    candidate_start = 2 * hidden_size
    hidden_gates = torch.baddbmm(bias, hidden_state, weight)
    hidden_candidate = hidden_gates[..., candidate_start:]
    gates = (input_gates[..., :candidate_start] + hidden_gates[..., :candidate_start]).sigmoid()
    input_candidate = input_gates[..., candidate_start:]
    reset_gate = gates[..., :hidden_size]
    candidate = torch.addcmul(input_candidate, reset_gate, hidden_candidate).tanh()
    update_gate = gates[..., hidden_size:]
    next_state = torch.lerp(candidate, hidden_state, update_gate)
    return GruStep(next_state, hidden_state, gates, hidden_candidate, candidate)


class GruScan(torch.autograd.Function):
    """Runs the GRU over a sequence, with a handwritten backpropagation through time.

    Autograd would run about thirty small operations per time step. This backward pass computes the
    local derivatives of all steps at once, which leaves five operations per step.
    """

    @staticmethod
    def forward(
        context: Any,
        input_gates: Tensor,
        hidden_state: Tensor,
        episode_continues: Tensor,
        weight: Tensor,
        bias: Tensor,
    ) -> Tensor:
        """Compute the hidden state after each step.

        Args:
            context: Autograd's context.
            input_gates: `[time, members, batch, 3 * hidden_size]` outputs of the input-to-hidden
                layer.
            hidden_state: `[members, batch, hidden_size]` state before the first step.
            episode_continues: `[time, members, batch, 1]`, which is 0 at the first step of an
                episode and 1 elsewhere.
            weight: `[members, hidden_size, 3 * hidden_size]` hidden-to-hidden weights.
            bias: `[members, 1, 3 * hidden_size]` hidden-to-hidden biases.

        Returns:
            `[time, members, batch, hidden_size]` hidden states.
        """
        steps = []
        for step_gates, step_mask in zip(
            input_gates.unbind(), episode_continues.unbind(), strict=True
        ):
            step = compute_gru_step(step_gates, hidden_state * step_mask, weight, bias)
            steps.append(step)
            hidden_state = step.next_state
        sequence = GruStep._make(torch.stack(values) for values in zip(*steps, strict=True))
        context.save_for_backward(
            sequence.previous_state,
            sequence.gates,
            sequence.hidden_candidate,
            sequence.candidate,
            episode_continues,
            weight,
        )
        return sequence.next_state

    @staticmethod
    def backward(context: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `input_gates`, `weight` and `bias`, and None for the others."""
        previous_state, gates, hidden_candidate, candidate, episode_continues, weight = (
            context.saved_tensors
        )
        # The derivatives of h' with respect to the pre-activations of n, r and z.
        reset_gate, update_gate = gates.chunk(2, -1)
        candidate_derivative = (1 - update_gate) * (1 - candidate * candidate)
        reset_derivative = candidate_derivative * hidden_candidate * reset_gate * (1 - reset_gate)
        update_derivative = (previous_state - candidate) * update_gate * (1 - update_gate)
        hidden_gate_derivatives = torch.stack(
            [reset_derivative, update_derivative, candidate_derivative * reset_gate], -2
        )

        state_grads = _backpropagate_through_time(
            output_grads[0], hidden_gate_derivatives, update_gate, episode_continues, weight
        )

        hidden_gate_grads = (hidden_gate_derivatives * state_grads.unsqueeze(-2)).flatten(-2)
        # r and z have the same gradient in both layers, but only the hidden layer's n is gated.
        input_gate_grads = torch.cat(
            [hidden_gate_grads[..., : gates.shape[-1]], candidate_derivative * state_grads], -1
        )
        flat_states = previous_state.transpose(0, 1).flatten(1, 2)
        flat_grads = hidden_gate_grads.transpose(0, 1).flatten(1, 2)
        weight_grad = flat_states.mT @ flat_grads
        bias_grad = flat_grads.sum(1, keepdim=True)
        return input_gate_grads, None, None, weight_grad, bias_grad


def _backpropagate_through_time(
    output_grads: Tensor,
    hidden_gate_derivatives: Tensor,
    update_gate: Tensor,
    episode_continues: Tensor,
    weight: Tensor,
) -> Tensor:
    """Return the total gradient of each step's hidden state. Time is the leading axis."""
    state_grads = output_grads.contiguous().clone()
    transposed_weight = weight.mT.contiguous()
    step_grads = state_grads.unbind()
    step_derivatives = hidden_gate_derivatives.unbind()
    step_update_gates = update_gate.unbind()
    step_masks = episode_continues.unbind()
    for step in range(len(step_grads) - 1, 0, -1):
        state_grad = step_grads[step]
        gate_grads = (step_derivatives[step] * state_grad.unsqueeze(-2)).flatten(-2)
        direct_grad = state_grad * step_update_gates[step]
        previous_state_grad = torch.baddbmm(direct_grad, gate_grads, transposed_weight)
        step_grads[step - 1].addcmul_(previous_state_grad, step_masks[step])
    return state_grads
