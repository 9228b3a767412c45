//! Atomic changes of one element.

use bytemuck::Pod;
use collectix_core::rma::{Access, Change, Update};
use collectix_core::signature::Method;

use super::Symmetric;
use super::access::accepted;
use crate::api::memory::{NOTHING, Pair};
use crate::error::{Error, Result};
use crate::{Element, Work};

/// An element that can be changed atomically: `i32`, `u32`, `i64` or `u64`.
pub trait Atom: Element + Pod + sealed::Word {}

mod sealed {
    pub trait Word {
        fn widen(self) -> u64;
        fn narrow(word: u64) -> Self;
    }
}

macro_rules! atoms {
    ($($type:ty),*) => {$(
        impl Atom for $type {}

        impl sealed::Word for $type {
            fn widen(self) -> u64 {
                self as u64
            }

            fn narrow(word: u64) -> Self {
                word as Self
            }
        }
    )*};
}

atoms!(i32, u32, i64, u64);

/// # Atomics
///
/// Each changes element `at` of rank `on`'s copy, and returns what it was.
impl<T: Atom> Symmetric<T> {
    /// Adds, wrapping.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn fetch_add(&self, value: T, on: usize, at: usize) -> Work<T> {
        self.fetch(self.update(Change::Add, value, at), on)
    }

    /// Bitwise and.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn fetch_and(&self, value: T, on: usize, at: usize) -> Work<T> {
        self.fetch(self.update(Change::And, value, at), on)
    }

    /// Bitwise or.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn fetch_or(&self, value: T, on: usize, at: usize) -> Work<T> {
        self.fetch(self.update(Change::Or, value, at), on)
    }

    /// Bitwise exclusive or.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn fetch_xor(&self, value: T, on: usize, at: usize) -> Work<T> {
        self.fetch(self.update(Change::Xor, value, at), on)
    }

    /// Replaces it.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn swap(&self, value: T, on: usize, at: usize) -> Work<T> {
        self.fetch(self.update(Change::Swap, value, at), on)
    }

    /// Replaces it if it is `expected`.
    #[doc = cancel_safety!(access)]
    #[track_caller]
    pub fn compare_swap(&self, expected: T, value: T, on: usize, at: usize) -> Work<T> {
        self.fetch(Update { expected: expected.widen(), ..self.update(Change::CompareSwap, value, at) }, on)
    }

    #[inline]
    pub(super) fn update(&self, change: Change, value: T, at: usize) -> Update {
        let (window, width) = (self.shared.number, size_of::<T>());
        let at = at.saturating_mul(width) as u64;
        Update { window, at, operand: value.widen(), expected: 0, width: width as u32, change: change as u32 }
    }

    #[inline]
    pub(super) fn check(&self, method: Method, at: usize) -> Result<()> {
        if at < self.len() {
            Ok(())
        } else {
            Err(Error::invalid(method, format!("{self:?} has no element {at}")))
        }
    }

    #[track_caller]
    fn fetch(&self, update: Update, on: usize) -> Work<T> {
        let method = Method::Atomic;
        match self
            .check(method, update.at as usize / size_of::<T>())
            .and_then(|()| self.shared.reach(method, on))
        {
            Ok(Some(_)) if self.shared.group.member.copy_queue.is_empty() => {
                Work::ready(Ok(T::narrow(self.shared.update_directly(on, &update))))
            }
            Ok(Some(_)) => self.shared.enqueue(move |shared| T::narrow(shared.update_directly(on, &update))),
            other => {
                let access =
                    Access { window: update.window, update, reply: Access::WORD, ..Access::default() };
                let request = other.map(|_| self.request(method, 1, on, access));
                self.shared.group.start(
                    request,
                    Pair(NOTHING, [T::default()]),
                    move |Pair(_, [before]), result| accepted(method, result).map(|()| before),
                )
            }
        }
    }
}
