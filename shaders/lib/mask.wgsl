// The predictor's choice: a bit for each neuron.

#buffer read mask: array<u32> // [token][mask_pitch / 32]
#param mask_pitch
#param first_neuron

fn is_selected(token: u32, neuron: u32) -> bool {
    // The partner of an odd last neuron lies past the end.
    let bit = token * params.mask_pitch + min(params.first_neuron + neuron, params.mask_pitch - 1u);
    return ((mask[bit / 32u] >> (bit % 32u)) & 1u) != 0u;
}
