//! What turns a neuron's dot products into its output.

/// The function applied to a neuron's gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    Silu,
    /// The exact one, with the error function.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    /// `g sigmoid(alpha g)`, where g is the gate held below `limit`. `up` is held within that limit too, and gains 1.
    ClampedSilu {
        alpha: f32,
        limit: f32,
    },
    /// The square of a ReLU. No neuron is skipped on its account.
    ReluSquared,
    Relu,
    /// A ReLU on the gate, and another on `up`.
    ReluOnBoth,
}

/// The normal distribution's tail past x is `t P(t) exp(-x² / 2)` to within 1e-7, where `t = 1 / (1 + TAIL_SCALE x)`
/// (Abramowitz and Stegun, 26.2.17). Unlike `tanh`, it has no term that can overflow.
pub(crate) const TAIL_SCALE: f32 = 0.231_641_9;
/// Of P, highest power first.
pub(crate) const TAIL_COEFFICIENTS: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
/// GELU's approximation by `tanh` is `x sigmoid(x (a + b x²))`, with these two numbers.
pub(crate) const TANH_GELU_COEFFICIENTS: [f32; 2] = [1.595_769_2, 0.071_354_814];

impl Activation {
    #[cfg(test)]
    pub(crate) const ALL: [Self; 7] = [
        Self::Silu,
        Self::Gelu,
        Self::GeluTanh,
        Self::ClampedSilu { alpha: 1.702, limit: 0.7 },
        Self::ReluSquared,
        Self::Relu,
        Self::ReluOnBoth,
    ];

    /// Whether a gate that is not positive switches its neuron off.
    pub(crate) fn is_relu(self) -> bool {
        matches!(self, Self::Relu | Self::ReluOnBoth)
    }

    pub(crate) fn apply(self, gate: f32) -> f32 {
        match self {
            Self::Silu => gate / (1.0 + (-gate).exp()),
            Self::Gelu => {
                let t = gate.abs().mul_add(TAIL_SCALE, 1.0).recip();
                let series = TAIL_COEFFICIENTS.iter().fold(0.0f32, |sum, &it| sum.mul_add(t, it));
                relu(gate) - gate.abs() * t * series * (-0.5 * gate * gate).exp()
            }
            Self::GeluTanh => {
                let [linear, cubic] = TANH_GELU_COEFFICIENTS;
                gate / (1.0 + (-gate * (linear + cubic * gate * gate)).exp())
            }
            Self::ClampedSilu { alpha, limit } => {
                let held = gate.clamp(f32::NEG_INFINITY, limit);
                held / (1.0 + (-alpha * held).exp())
            }
            Self::ReluSquared => relu(gate) * relu(gate),
            Self::Relu | Self::ReluOnBoth => relu(gate),
        }
    }

    /// A neuron's output. For one that has no `up` row, `up` is 1.
    pub(crate) fn output(self, gate: f32, up: f32) -> f32 {
        let factor = match self {
            Self::ReluOnBoth => relu(up),
            Self::ClampedSilu { limit, .. } => up.clamp(-limit, limit) + 1.0,
            _ => up,
        };
        self.apply(gate) * factor
    }
}

/// Not `max`, which would hide a NaN.
fn relu(value: f32) -> f32 {
    if value <= 0.0 { 0.0 } else { value }
}

#[cfg(test)]
mod tests {
    use super::Activation;

    #[test]
    fn gelu_is_pytorchs_and_is_safe_far_from_zero() {
        let cases =
            [(-14.0, 0.0), (-3.0, -0.004_049_694), (-1.0, -0.158_655_26), (0.5, 0.345_731_23), (2.0, 1.954_499_7)];
        for (gate, expected) in cases.into_iter().chain([14.0, 60.0, 1e30].map(|it| (it, it))) {
            assert!((Activation::Gelu.apply(gate) - expected).abs() < 5e-7, "{gate}");
        }
    }
}
