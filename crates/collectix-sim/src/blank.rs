//! Buffers with no memory.

use std::marker::PhantomData;

use collectix::{Buffer, BufferMut, Element, Elements, ElementsMut};

use crate::world;

/// A buffer that has a length and nothing else, for a [timing-only](crate::Simulation::timing_only) run.
///
/// ```
/// use collectix::ReduceOp;
/// use collectix_sim::{Blank, Simulation};
///
/// let report = Simulation::new(2).timing_only().run(async |group| {
///     group.all_reduce(Blank::<f32>::new(1 << 28), ReduceOp::Avg).await.unwrap();
/// })?;
/// println!("a gigabyte takes {:?}", report.elapsed());
/// # Ok::<(), collectix_sim::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Blank<T> {
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Blank<T> {
    /// A buffer of this many elements.
    ///
    /// # Panics
    ///
    /// Outside a timing-only simulation.
    #[track_caller]
    pub fn new(len: usize) -> Self {
        let is_timing_only = world::with(|world| world.is_timing_only);
        assert!(is_timing_only == Some(true), "a `Blank` buffer needs a timing-only simulation");
        Self { len, element: PhantomData }
    }
}

impl<T: Element> Buffer for Blank<T> {
    type Element = T;

    fn elements(&self) -> Elements<'_, T> {
        Elements::nowhere(self.len)
    }
}

impl<T: Element> BufferMut for Blank<T> {
    fn elements_mut(&mut self) -> ElementsMut<'_, T> {
        ElementsMut::nowhere(self.len)
    }
}
