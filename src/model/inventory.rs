//! Lists the matrices that a model multiplies by.

use super::{DenseWeights, Down, HyperConnection, LayerWeights, Matrix, Predictor, Weights};

impl Matrix {
    pub(crate) fn packed_bytes(&self) -> usize {
        self.rows * self.format.packed_bytes(self.columns)
    }
}

impl DenseWeights {
    /// The gate, down and any up matrix.
    pub(crate) fn neuron_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let (Down::ByOutput(down) | Down::ByNeuron(down)) = &self.down;
        [&self.gate, down].into_iter().chain(&self.up)
    }
}

impl HyperConnection {
    /// The matrices of each of its two products, in the order in which they are stacked.
    pub(crate) fn products(&self) -> [Vec<&Matrix>; 2] {
        [[&self.down].into_iter().chain(&self.inject).collect(), vec![&self.up]]
    }
}

impl LayerWeights {
    pub(crate) fn predictor(&self) -> Option<&Predictor> {
        self.dense.as_ref()?.predictor.as_ref()
    }

    /// The matrices that the mixer's input is multiplied by, in the order in which they are stacked.
    pub(crate) fn projections(&self) -> impl Iterator<Item = &Matrix> {
        [&self.query, &self.key, &self.value].into_iter().chain(&self.mixer_gates)
    }

    /// Every matrix but the routed experts'.
    pub(crate) fn shared_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let mixer = self.projections().chain([&self.attention_output]);
        let neurons = self.dense.iter().flat_map(DenseWeights::neuron_matrices);
        let predictor = self.predictor().into_iter().flat_map(|predictor| [&predictor.reduce, &predictor.expand]);
        let router = self.moe.iter().flat_map(|moe| [&moe.router].into_iter().chain(&moe.shared_gate));
        let connections = self.connections.iter().flatten().flat_map(HyperConnection::products).flatten();
        let indexer = self.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]);
        let ngrams = self.ngrams.iter().flat_map(|ngrams| [&ngrams.key, &ngrams.value]);
        mixer.chain(neurons).chain(predictor).chain(router).chain(connections).chain(indexer).chain(ngrams)
    }

    /// The matrices of the first expert, if there are experts. The others have the same shapes and formats.
    pub(crate) fn expert_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let first = self.moe.iter().map(|moe| &moe.experts[0]);
        first.flat_map(|expert| [&expert.gate, &expert.up, &expert.down])
    }
}

impl Weights {
    /// The bytes of all layers and the output head, once they are loaded.
    pub(crate) fn packed_bytes(&self) -> usize {
        let connection = self.output_connection.iter().flat_map(HyperConnection::products).flatten();
        let mut bytes = connection.chain([&self.output]).map(Matrix::packed_bytes).sum();
        for layer in &self.layers {
            bytes += layer.shared_matrices().map(Matrix::packed_bytes).sum::<usize>();
            let experts = layer.moe.as_ref().map_or(0, |moe| moe.experts.len());
            bytes += experts * layer.expert_matrices().map(Matrix::packed_bytes).sum::<usize>();
        }
        bytes
    }
}
