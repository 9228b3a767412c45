//! The two ways in which a call reaches its rank: [`Group::start`] for owned buffers, and [`Group::run`] for borrowed
//! ones. The other functions here put a [`Descriptor`] and its buffers together for them.

use collectix_core::call::Origin;
use collectix_core::dtype::{NoMemory, try_zeroed};
use collectix_core::engine::{Envelope, Request, Submission, Success};
use collectix_core::operation::{Buffers, Stages, Step};
use collectix_core::signature::Method;

use super::Group;
use super::descriptor::{Descriptor, Lengths};
use super::memory::{NOTHING, Pair, Sink, Source};
use crate::buffer::len;
use crate::error::{Error, Result};
use crate::gpu::{DeviceCall, Extents, GroupCall};
use crate::progress::{LONG_CALL_BYTES, OwnedBuffers, lend};
use crate::runtime::job::Job;
use crate::runtime::worker::dispose;
use crate::telemetry::RecordedCall;
use crate::{Buffer, BufferMut, Element, Work};

impl Group {
    /// Starts a call on owned memory. `conclude` gets the memory back however the call ends.
    #[track_caller]
    #[inline(always)]
    pub(super) fn start<M: OwnedBuffers, T>(
        &self,
        request: Result<impl Into<Request>>,
        mut memory: M,
        conclude: impl FnOnce(M, Result<Success>) -> Result<T> + Send + 'static,
    ) -> Work<T> {
        let (rank, submission) = (&self.member.rank, self.submission());
        let request = match rank.check_process().and(request) {
            Ok(request) => request.into(),
            Err(error) => return Work::ready(conclude(memory, Err(error))),
        };
        let extents = memory.extents();
        let device = (!extents.is_empty()).then(|| self.on_device(&request, extents));
        let device = match device.transpose() {
            Ok(device) => device,
            Err(error) => return Work::ready(conclude(memory, Err(error))),
        };
        let end = device.as_ref().map(|device| device.end());
        let recorded = self.record(&request, &submission);
        let mut caller = rank.call(&self.member.roster, &submission, &request);
        if device.is_none() && caller.try_fast_path(&mut memory, false) {
            drop(caller);
            return Work::ready(conclude(memory, Ok(Success::Collective))).recorded_as(recorded);
        }
        let device = device.or_else(|| self.on_host(&request));
        Work::running(rank, end, memory, conclude, |buffers| caller.start(buffers, device))
            .recorded_as(recorded)
    }

    /// Notes a call that is about to be made, if the job is being recorded.
    #[inline(always)]
    pub(super) fn record(&self, request: &Request, submission: &Submission) -> Option<Box<RecordedCall>> {
        self.member.rank.recording()?.note_call(&self.member.roster, request, submission.origin)
    }

    /// The device side of a call on device buffers. A call on a stream that is capturing a graph is refused.
    #[track_caller]
    #[inline(never)]
    fn on_device(&self, request: &Request, extents: Extents) -> Result<Box<DeviceCall>> {
        let device =
            DeviceCall::new(self.member.rank.gpu(), extents, self.after.as_ref(), self.group_call(request));
        let device = device.map_err(|error| Error::invalid(request.signature(), error));
        match *request {
            Request::Collective(_) => self.admit(device),
            Request::Message { signature, peer, .. } if device.is_err() => {
                let is_send = signature.method() == Some(Method::Send);
                self.admit_transfers(device, || vec![Envelope { is_send, tag: signature.root, peer }])
            }
            _ => device,
        }
    }

    /// The device side of a call on host memory. It needs one only if other ranks may give it to the vendor's library.
    #[inline]
    fn on_host(&self, request: &Request) -> Option<Box<DeviceCall>> {
        let may_join = self.member.devices.may_have_communicator();
        may_join.then(|| DeviceCall::for_host(self.member.rank.gpu(), self.group_call(request)))?
    }

    fn group_call<'a>(&'a self, request: &'a Request) -> GroupCall<'a> {
        GroupCall {
            request,
            options: &self.options,
            roster: &self.member.roster,
            devices: &self.member.devices,
        }
    }

    /// Runs a call on borrowed memory to its end.
    #[track_caller]
    #[inline(always)]
    pub(super) fn run(
        &self,
        request: impl Into<Request>,
        mut memory: impl Buffers + Send,
    ) -> Result<Success> {
        let (rank, submission) = (&self.member.rank, self.submission());
        rank.check_process()?;
        let request = request.into();
        let recorded = self.record(&request, &submission).inspect(|call| call.note_wait());
        let mut caller = rank.call(&self.member.roster, &submission, &request);
        if caller.try_fast_path(&mut memory, true) {
            drop(caller);
            recorded.iter().for_each(|call| call.note_end());
            return Ok(Success::Collective);
        }
        let result = lend(&mut memory, |buffers| caller.run(buffers, self.on_host(&request)));
        recorded.iter().for_each(|call| call.note_end());
        rank.runtime().resume();
        result
    }

    #[track_caller]
    #[inline]
    pub(super) fn submission(&self) -> Submission<'_> {
        let origin = self.origin.unwrap_or(Origin::caller());
        Submission { group: self.member.roster.id, options: &self.options, origin }
    }

    #[track_caller]
    #[inline(always)]
    pub(super) fn start_in_place<B: BufferMut + 'static>(
        &self,
        descriptor: Descriptor,
        buffer: B,
    ) -> Work<B> {
        let call = self.admit(descriptor.check(self, B::Element::DTYPE, 0, len(&buffer)));
        self.start(call, Pair(NOTHING, buffer), |Pair(_, buffer), result| hand_back(buffer, result))
    }

    /// Starts a collective that fills the caller's output.
    #[doc(hidden)]
    #[track_caller]
    #[inline(always)]
    pub fn start_into<I, O>(&self, descriptor: Descriptor, input: I, output: O) -> Work<(I, O)>
    where
        I: Buffer + 'static,
        O: BufferMut<Element = I::Element> + 'static,
    {
        let call = self.admit(descriptor.check(self, I::Element::DTYPE, len(&input), len(&output)));
        self.start(call, Pair(input, output), |Pair(input, output), result| {
            hand_back((input, output), result)
        })
    }

    /// Runs a collective on borrowed slices to its end.
    #[doc(hidden)]
    #[track_caller]
    #[inline(always)]
    pub fn run_into<T: Element>(&self, descriptor: Descriptor, input: &[T], output: &mut [T]) -> Result<()> {
        let call = self.admit(descriptor.check(self, T::DTYPE, input.len(), output.len()))?;
        self.run(call, Pair(input, output)).map(drop)
    }

    /// Starts a collective that allocates its output. `part_len` counts only for an even scatter.
    #[track_caller]
    pub(super) fn start_allocating<I: Buffer + 'static>(
        &self,
        descriptor: Descriptor,
        input: I,
        part_len: usize,
    ) -> Work<Vec<I::Element>> {
        let checked = descriptor.check_input(self, I::Element::DTYPE, len(&input), part_len).and_then(
            |(call, output)| match output.unwrap_or(0) {
                output if output <= isize::MAX as usize / size_of::<I::Element>() => Ok((call, output)),
                output => Err(descriptor.refuse(format!("an output of {output} elements is too long"))),
            },
        );
        let (call, output_len) = match self.admit(checked) {
            Ok(checked) => checked,
            Err(error) => return Work::ready(Err(error.returning(input))),
        };
        let allocate = move || try_zeroed(output_len);
        if len(&input).max(output_len) < LONG_CALL_BYTES / size_of::<I::Element>()
            && let Ok(output) = allocate()
        {
            return self.start(Ok(call), Pair(input, output), |Pair(input, output), result| {
                hand_back(input, result).map(free).map(|()| output)
            });
        }
        // Zeroing the output and freeing the input take milliseconds, so the worker does both. If it finds no
        // memory, the group fails when the call's turn comes.
        let rank = &self.member.rank;
        let output = LateOutput { elements: Vec::new(), job: Some(Job::spawn(rank.runtime(), allocate)) };
        let buffers = Allocating { input, output };
        let work = self.start(Ok(call.with_stages()), buffers, |Allocating { input, output }, result| {
            Ok((hand_back(input, result)?, output.elements))
        });
        let finish = |(input, output)| {
            free(input);
            Ok(output)
        };
        work.finishing_with(rank, |_| true, finish)
    }

    /// Starts a collective on lists of buffers. `pick` chooses what the caller gets back of the two lists.
    #[track_caller]
    pub(super) fn start_on_lists<I, O, R>(
        &self,
        descriptor: Descriptor,
        inputs: Vec<I>,
        outputs: Vec<O>,
        pick: fn(Vec<I>, Vec<O>) -> R,
    ) -> Work<R>
    where
        I: Buffer + 'static,
        O: BufferMut + 'static,
        R: Send + 'static,
    {
        let call =
            self.admit(descriptor.check_lists(self, O::Element::DTYPE, lengths(&inputs), lengths(&outputs)));
        self.start(
            call,
            Pair::joined(inputs, outputs, descriptor.parts_per_buffer(self)),
            move |Pair(inputs, outputs), result| hand_back(pick(inputs.buffers, outputs.buffers), result),
        )
    }

    /// Runs a collective on lists of borrowed slices to its end.
    #[track_caller]
    pub(super) fn run_on_lists<T: Element>(
        &self,
        descriptor: Descriptor,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
    ) -> Result<()> {
        let call = self.admit(descriptor.check_lists(self, T::DTYPE, lengths(inputs), lengths(outputs)))?;
        let outputs = outputs.iter_mut().map(|output| &mut **output).collect();
        self.run(call, Pair::joined(inputs.to_vec(), outputs, descriptor.parts_per_buffer(self))).map(drop)
    }
}

/// Returns the buffer, in the error if need be.
#[inline]
pub(super) fn hand_back<B: Send + 'static, T>(buffer: B, result: Result<T>) -> Result<B> {
    match result {
        Ok(_) => Ok(buffer),
        Err(error) => Err(error.returning(buffer)),
    }
}

pub(super) fn lengths<B: Buffer>(buffers: &[B]) -> impl Lengths {
    buffers.iter().map(len)
}

/// Drops a buffer, on the worker if it is on a device.
fn free(buffer: impl Buffer + 'static) {
    if buffer.elements().device().is_some() {
        dispose(buffer);
    }
}

/// The buffers of a call that begins once the worker has allocated its output.
struct Allocating<I: Buffer> {
    input: I,
    output: LateOutput<I::Element>,
}

struct LateOutput<T: Element> {
    elements: Vec<T>,
    /// Taken when the elements are in place.
    job: Option<Job<Result<Vec<T>, NoMemory>>>,
}

impl<I: Buffer> Buffers for Allocating<I> {
    fn view(&mut self, input_at: Option<usize>, output_at: Option<usize>) -> (&[u8], &mut [u8]) {
        let input = input_at.map_or(&[][..], |at| self.input.read_from(at));
        (input, output_at.map_or(&mut [], |at| self.output.elements.write_from(at)))
    }
}

impl<I: Buffer + 'static> OwnedBuffers for Allocating<I> {
    fn extents(&mut self) -> Extents {
        Extents { input: self.input.readable_extents(), ..Extents::default() }
    }

    fn stages(&mut self) -> Option<&mut dyn Stages> {
        Some(&mut self.output)
    }
}

impl<T: Element> Stages for LateOutput<T> {
    fn step(&mut self) -> Step {
        let Some(job) = &mut self.job else { return Step::Done };
        match job.try_take() {
            None => Step::Waiting { on_device: false },
            Some(Err(lack)) => Step::NoMemory(lack),
            Some(Ok(elements)) => {
                (self.elements, self.job) = (elements, None);
                Step::Begin
            }
        }
    }
}
