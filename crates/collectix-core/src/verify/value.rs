//! The symbols that stand in for data.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::flaw::{Violation, require};

/// The content of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    /// The chunk of the contributors' vectors that it was made from.
    pub origin: u32,
    pub tree: Expression,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// One rank's elements, as the caller gave them.
    Contribution,
    /// In the accumulator's type.
    Partial,
    /// Ready for the caller. Where nothing is reduced, values are final from the start.
    Final,
}

impl Value {
    /// The value as an operand of further arithmetic.
    pub fn partial(self) -> Result<Self, Violation> {
        require(self.stage != Stage::Final, Violation::AlreadyFinished)?;
        Ok(Self { stage: Stage::Partial, ..self })
    }

    /// The value, provided that it is ready for the caller.
    pub fn finished(self) -> Result<Self, Violation> {
        require(self.stage == Stage::Final, Violation::Unfinished).map(|()| self)
    }
}

/// An expression over the ranks' contributions. Equal expressions of one [`Forest`] have equal
/// numbers, and give equal bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expression(u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    Leaf {
        rank: u32,
        premultiplied: bool,
    },
    Reduce(Expression, Expression),
    /// What the codec makes of an expression.
    Rounded(Expression),
}

/// Every expression met so far, each stored once.
#[derive(Default)]
pub struct Forest {
    /// Each tree's top node and number of leaves, at the index of its expression.
    nodes: IndexMap<Node, u32, FxBuildHasher>,
}

impl Forest {
    pub fn leaf(&mut self, rank: usize, premultiplied: bool) -> Expression {
        self.intern(Node::Leaf { rank: rank as u32, premultiplied }, 1)
    }

    pub fn reduce(&mut self, left: Expression, right: Expression) -> Expression {
        self.intern(Node::Reduce(left, right), self.leaves(left).saturating_add(self.leaves(right)))
    }

    pub fn round(&mut self, tree: Expression) -> Expression {
        self.intern(Node::Rounded(tree), self.leaves(tree))
    }

    pub fn node(&self, tree: Expression) -> Node {
        self.nodes.keys()[tree.0 as usize]
    }

    pub fn leaves(&self, tree: Expression) -> u32 {
        self.nodes[tree.0 as usize]
    }

    fn intern(&mut self, node: Node, leaves: u32) -> Expression {
        Expression(self.nodes.insert_full(node, leaves).0 as u32)
    }
}
