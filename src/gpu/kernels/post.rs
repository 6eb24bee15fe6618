//! Writes what the host's lanes need where an exchange awaits it.

use super::{FULL_WORKGROUP, Input, Kernels, Mask};
use crate::gpu::exchange::EMPTY;
use crate::gpu::extent::Height;
use crate::gpu::{Call, Exchange};

impl Kernels<'_> {
    pub(crate) fn post_input(&self, input: &Input, exchange: &Exchange) -> Call {
        input.bind(self.post(0, exchange.width, exchange), exchange.width)
    }

    pub(crate) fn post_mask(&self, mask: &Mask, exchange: &Exchange) -> Call {
        mask.bind(self.post(exchange.width, mask.pitch / 16, exchange))
    }

    /// Has a `call` of `make_input` for a few tokens do the work of `post_input` too, which saves a dispatch and a pass.
    pub(crate) fn posting_input(&self, call: Call, exchange: &Exchange) -> Call {
        let call = call.flag("POSTS", true).number("EMPTY", EMPTY as usize);
        call.bind("posted", &exchange.posted()).param("posted_pitch", exchange.pitch)
    }

    /// Has a `call` of `compact` with a mask do the work of `post_mask` too.
    pub(crate) fn posting_mask(&self, call: Call, exchange: &Exchange) -> Call {
        let call = call.flag("POSTS", true).bind("posted", &exchange.posted());
        let call = call.param("posted_pitch", exchange.pitch).param("first_posted", exchange.width);
        // One more layer of workgroups does the posting.
        Call { depth: call.depth + 1, ..call }
    }

    fn post(&self, first_word: usize, words: usize, exchange: &Exchange) -> Call {
        let call = self.call("post", FULL_WORKGROUP).number("EMPTY", EMPTY as usize).bind("out", &exchange.posted());
        call.param("out_pitch", exchange.pitch)
            .param("first_word", first_word)
            .param("words", words)
            .grid(words.div_ceil(FULL_WORKGROUP), Height::PerTokens(1))
    }
}
