//! The host memory that a timed call works on.

use std::ops::{Deref, DerefMut};

use clap::ValueEnum;
use collectix::{Buffer, BufferMut, Element, Elements, ElementsMut, Group, SharedBuffer};

use super::allocate;
use crate::Outcome;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Memory {
    /// A `Vec`
    Heap,
    /// A buffer from `Group::alloc`, which the ranks of a host read in place
    Shared,
}

pub enum HostBuffer<T> {
    Heap(Vec<T>),
    Shared(SharedBuffer<T>),
}

impl<T: Element> HostBuffer<T> {
    pub fn zeroed(memory: Memory, group: &Group, len: usize) -> Outcome<Self> {
        Ok(match memory {
            Memory::Heap => Self::Heap(allocate(group, len)?),
            Memory::Shared => Self::Shared(group.alloc(len)?),
        })
    }
}

impl<T> Default for HostBuffer<T> {
    fn default() -> Self {
        Self::Heap(Vec::new())
    }
}

impl<T> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Heap(elements) => elements,
            Self::Shared(elements) => elements,
        }
    }
}

impl<T> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(elements) => elements,
            Self::Shared(elements) => elements,
        }
    }
}

impl<T: Element> Buffer for HostBuffer<T> {
    type Element = T;

    fn elements(&self) -> Elements<'_, T> {
        self[..].into()
    }
}

impl<T: Element> BufferMut for HostBuffer<T> {
    fn elements_mut(&mut self) -> ElementsMut<'_, T> {
        (&mut self[..]).into()
    }
}
