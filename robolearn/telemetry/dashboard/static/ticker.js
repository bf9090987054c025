// A worker, because a browser slows the timers of a hidden tab down to one a minute.

postMessage(null);
setInterval(() => postMessage(null), 500);
