// The gate on attention's result.

#import sigmoid

#buffer read gates: array<vec4<f32>> // [token][gate_pitch / 4], from first_gate / 4 on
#param gate_pitch
#param first_gate

fn output_gate(token: u32, chunk: u32) -> vec4<f32> {
    return sigmoid(gates[(token * params.gate_pitch + params.first_gate) / 4u + chunk]);
}
