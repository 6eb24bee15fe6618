//! An architecture as data: everything that the forward pass needs beside the weights.

/// The function applied to a neuron's gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    Silu,
    Relu,
}

impl Activation {
    pub(crate) fn apply(self, gate: f32) -> f32 {
        match self {
            Self::Silu => gate / (1.0 + (-gate).exp()),
            // Not `max`, which would hide a NaN.
            Self::Relu if gate <= 0.0 => 0.0,
            Self::Relu => gate,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Description {
    pub layers: usize,
    /// Length of the residual stream; a multiple of 32.
    pub width: usize,
    /// Feed-forward neurons in a layer; a multiple of 32.
    pub neurons: usize,
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// A multiple of 8, at most 256; `heads * head_size` is a multiple of 32.
    pub head_size: usize,
    /// Rows of the embedding and of the output head.
    pub vocabulary: usize,
    /// The longest context that the model was trained for.
    pub max_context: usize,
    pub norm_epsilon: f32,
    pub activation: Activation,
    /// Radians a position for each pair `(2 i, 2 i + 1)` of a head: `head_size / 2` values.
    /// Files that pair the two halves of a head are reordered on load, so one rotation serves all.
    pub rope_frequencies: Vec<f32>,
}

impl Description {
    /// One layer with a ReLU and one head, for running kernels on their own.
    pub(crate) fn of_width(width: usize, neurons: usize) -> Self {
        Self {
            layers: 1,
            width,
            neurons,
            heads: 1,
            kv_heads: 1,
            head_size: 32,
            vocabulary: 1,
            max_context: 1,
            norm_epsilon: 0.0,
            activation: Activation::Relu,
            rope_frequencies: Vec::new(),
        }
    }

    pub(crate) fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    /// Writes the `[cos, sin]` of each pair of a head at `position`.
    pub(crate) fn rotations(&self, position: usize, out: &mut [[f32; 2]]) {
        for (frequency, rotation) in self.rope_frequencies.iter().zip(out) {
            let (sin, cos) = (position as f64 * f64::from(*frequency)).sin_cos();
            *rotation = [cos as f32, sin as f32];
        }
    }
}
