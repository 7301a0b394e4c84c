//go:build cgo

package cuda

/*
#include <stdint.h>

typedef uintptr_t word;
typedef struct { word at[11]; } arguments;

static int trampoline(word function, arguments a) {
	return ((int (*)(word, word, word, word, word, word, word, word, word, word, word))function)(
		a.at[0], a.at[1], a.at[2], a.at[3], a.at[4], a.at[5], a.at[6], a.at[7], a.at[8], a.at[9], a.at[10]);
}

static int short_trampoline(word function, word a, word b, word c, word d) {
	return ((int (*)(word, word, word, word))function)(a, b, c, d);
}

typedef struct { uint64_t value; int64_t result; } answer;

static answer ask_trampoline(word function, word subject) {
	uint64_t value = 0;
	int result = ((int (*)(word, void *))function)(subject, &value);
	return (answer){value, result};
}
*/
import "C"

// call goes through a trampoline, which takes less than half of purego's time. The arguments
// travel by value, so nothing escapes, and the function is free to call back into Go.
func (p *proc) call(args ...uintptr) result {
	if len(args) <= 4 {
		var few [4]C.word
		for i, arg := range args {
			few[i] = C.word(arg)
		}
		return result(C.short_trampoline(C.word(p.addr), few[0], few[1], few[2], few[3]))
	}
	var words C.arguments
	for i, arg := range args {
		words.at[i] = C.word(arg)
	}
	return result(C.trampoline(C.word(p.addr), words))
}

// ask makes a call that takes one argument and gives one answer.
func (p *proc) ask(subject uintptr) (cell, result) {
	answer := C.ask_trampoline(C.word(p.addr), C.word(subject))
	return cell{uint64(answer.value)}, result(answer.result)
}
