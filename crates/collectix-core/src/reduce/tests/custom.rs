use super::*;

fn combine(op: ReduceOp, mut own: i32, incoming: i32, incoming_first: bool) -> Result<i32, OperatorPanic> {
    let target = Target::Finished { bytes: bytemuck::bytes_of_mut(&mut own), contributions: 2 };
    let reducer = Reducer::new(DType::I32, op, 2).unwrap();
    reducer.combine(target, Own::InTarget, elements(&incoming.to_ne_bytes()), incoming_first).map(|()| own)
}

#[test]
fn operands_come_in_the_order_asked_for() {
    let op = ReduceOp::custom("minus", &i32::wrapping_sub);
    assert_eq!((op.kind(), op.custom_name()), (OpKind::Custom, Some("minus")));
    assert_eq!(combine(op, 5, 3, false), Ok(2));
    assert_eq!(combine(op, 5, 3, true), Ok(-2));
}

#[test]
fn a_panic_becomes_an_error_with_its_message() {
    let literal = ReduceOp::custom("literal", &|_: i32, _| panic!("no"));
    let formatted = ReduceOp::custom("formatted", &|a: i32, _| panic!("not {a}"));
    assert_eq!(combine(literal, 5, 3, false).unwrap_err().message, "no");
    assert_eq!(combine(formatted, 5, 3, false).unwrap_err().message, "not 5");
}

#[test]
fn a_narrow_float_is_not_widened() {
    let ranks = [256.0, 1.0, 1.0].map(|value| [bf16::from_f32(value)]);
    assert_eq!(reduce(ReduceOp::custom("add", &|a: bf16, b| a + b), &ranks)[0].to_f32(), 256.0);
    assert_eq!(reduce(ReduceOp::Sum, &ranks)[0].to_f32(), 258.0);
}

#[test]
fn a_function_of_another_type_is_refused() {
    let error = Reducer::new(DType::I32, ReduceOp::custom("hypot", &f32::hypot), 2).unwrap_err();
    assert_eq!(error.to_string(), "cannot reduce i32 with custom: the function \"hypot\" takes f32");
}
