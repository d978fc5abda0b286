// The view library. Everything that `html` is given becomes text or an attribute, and never markup.
export const { render, Fragment } = window.preact;
export const { useEffect, useErrorBoundary, useLayoutEffect, useMemo, useReducer, useRef, useState } =
  window.preactHooks;
export const html = window.htm.bind(window.preact.h);

/** State that several components share. `use()` redraws its caller when that changes. */
export function store(state) {
  const listeners = new Set();
  return {
    get: () => state,
    set(changes) {
      state = { ...state, ...changes };
      listeners.forEach((redraw) => redraw());
    },
    use() {
      const [, redraw] = useReducer((count) => count + 1, 0);
      useLayoutEffect(() => {
        listeners.add(redraw);
        return () => listeners.delete(redraw);
      }, []);
      return state;
    },
  };
}
