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
*/
import "C"

// call goes through a trampoline, which takes less than half of purego's time. The arguments
// travel by value, so nothing escapes, and the function is free to call back into Go.
func (p *proc) call(args ...uintptr) result {
	var words C.arguments
	for i, arg := range args {
		words.at[i] = C.word(arg)
	}
	return result(C.trampoline(C.word(p.addr), words))
}
