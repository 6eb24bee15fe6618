//! The cached texts as a tree, with a node for each page of tokens. Texts that begin alike share nodes.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use super::types::{Scope, Token};
use crate::plan::{PAGE_TOKENS, POOLS};

pub(super) type NodeId = usize;

/// Where a node's keys and values lie in one pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Location {
    #[default]
    Absent,
    Page(u32),
    Swapped(u32),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Entry {
    pub location: Location,
    /// The open sequences that attend to it. While there are any, it keeps its page.
    pub pins: usize,
    /// When it was last unpinned, by its pool's clock.
    pub last_used: u64,
}

#[derive(Debug, Default)]
pub(super) struct Node {
    scope: Scope,
    parent: Option<NodeId>,
    /// Only a node with a whole page of tokens has children. Two of them may hold the same tokens.
    children: Vec<NodeId>,
    /// Those that have been committed.
    pub tokens: Vec<Token>,
    /// Bit `i` is set if a prompt or a reply ended with `tokens[i]`.
    ends: u64,
    /// The open sequences that pass through it.
    pub users: usize,
    pub entries: [Entry; POOLS],
}

const _: () = assert!(PAGE_TOKENS <= u64::BITS as usize);

impl Node {
    /// Whether nothing depends on it.
    pub(super) fn is_idle_leaf(&self) -> bool {
        self.users == 0 && self.children.is_empty()
    }

    pub(super) fn mark_end(&mut self) {
        self.ends |= 1 << (self.tokens.len() - 1);
    }

    pub(super) fn ends_after(&self, tokens: usize) -> bool {
        self.ends >> (tokens - 1) & 1 == 1
    }

    pub(super) fn truncate(&mut self, tokens: usize) {
        if tokens < self.tokens.len() {
            self.tokens.truncate(tokens);
            self.ends &= (1 << tokens) - 1;
        }
    }
}

#[derive(Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    /// The first page of each text, by scope.
    roots: HashMap<Scope, Vec<NodeId>>,
}

impl Tree {
    /// Adds a node with no tokens.
    pub(super) fn add(&mut self, scope: Scope, parent: Option<NodeId>) -> NodeId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        });
        self.nodes[id] = Node { scope, parent, tokens: Vec::with_capacity(PAGE_TOKENS), ..Node::default() };
        match parent {
            Some(parent) => self.nodes[parent].children.push(id),
            None => self.roots.entry(scope).or_default().push(id),
        }
        id
    }

    /// Adds a sibling of `original` with its first `tokens`, and none of its ends.
    pub(super) fn branch(&mut self, original: NodeId, tokens: usize) -> NodeId {
        let id = self.add(self[original].scope, self[original].parent);
        let [original, copy] = self.nodes.get_disjoint_mut([original, id]).expect("a new node is another node");
        copy.tokens.extend(&original.tokens[..tokens]);
        id
    }

    /// A sibling with the same tokens that no sequence uses.
    pub(super) fn idle_twin(&self, id: NodeId) -> Option<NodeId> {
        let node = &self[id];
        let siblings = match node.parent {
            Some(parent) => &self[parent].children,
            None => &self.roots[&node.scope],
        };
        siblings
            .iter()
            .copied()
            .find(|&other| other != id && self[other].users == 0 && self[other].tokens == node.tokens)
    }

    /// Whether two nodes follow the same text, and have their first so many `tokens` in common.
    pub(super) fn begin_alike(&self, one: NodeId, other: NodeId, tokens: usize) -> bool {
        let [one, other] = [&self[one], &self[other]].map(|node| (node.scope, node.parent, node.tokens.get(..tokens)));
        one == other
    }

    /// Gives a node the children and the ends of its twin, which is left a leaf.
    pub(super) fn inherit(&mut self, heir: NodeId, twin: NodeId) {
        let children = std::mem::take(&mut self[twin].children);
        for &child in &children {
            self[child].parent = Some(heir);
        }
        self[heir].children.extend(children);
        self[heir].ends |= self[twin].ends;
    }

    /// Removes a leaf, and returns its parent.
    pub(super) fn remove(&mut self, id: NodeId) -> Option<NodeId> {
        let Node { scope, parent, .. } = std::mem::take(&mut self.nodes[id]);
        self.vacant.push(id);
        if let Some(parent) = parent {
            self.nodes[parent].children.retain(|&child| child != id);
        } else if let Some(roots) = self.roots.get_mut(&scope) {
            roots.retain(|&root| root != id);
            if roots.is_empty() {
                self.roots.remove(&scope);
            }
        }
        parent
    }

    /// Every node of a scope, each before its children.
    pub(super) fn nodes_of(&self, scope: Scope) -> Vec<NodeId> {
        let mut nodes = self.roots.get(&scope).cloned().unwrap_or_default();
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(&self[node].children);
            next += 1;
        }
        nodes
    }

    /// Calls `visit` for each branch that begins as `tokens` do, with its nodes and the number of tokens in common.
    pub(super) fn for_each_match(&self, scope: Scope, tokens: &[Token], mut visit: impl FnMut(&[NodeId], usize)) {
        let mut pending: Vec<_> = self.roots.get(&scope).into_iter().flatten().map(|&root| (root, 0)).collect();
        let mut path = Vec::new();
        while let Some((id, depth)) = pending.pop() {
            path.truncate(depth);
            path.push(id);
            let (node, start) = (&self[id], depth * PAGE_TOKENS);
            let common = node.tokens.iter().zip(&tokens[start..]).take_while(|(held, wanted)| held == wanted).count();
            let before = pending.len();
            if common == PAGE_TOKENS {
                let next = tokens.get(start + PAGE_TOKENS);
                let continues = |child: &&NodeId| next.is_some() && self[**child].tokens.first() == next;
                pending.extend(node.children.iter().filter(continues).map(|&child| (child, depth + 1)));
            }
            if common > 0 && pending.len() == before {
                visit(&path, start + common);
            }
        }
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id]
    }
}
