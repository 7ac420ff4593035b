// What is wrong just now. It stands above every view.

import { $, command, make, renew } from "./dom.js";
import { moment, sentence } from "./words.js";

export function showTroubles({ troubles, routes }) {
  const item = ({ route, title, detail, advice, command: line, since }) => {
    const place = [routes.length > 1 && route && `Route ${route}`, since && `Since ${moment(since)}`].filter(Boolean);
    return make(
      "li.problem",
      make("strong", sentence(title)),
      place.length > 0 && make("p.quiet", place.join(" · ")),
      detail && make("p.detail", detail),
      advice && make("p", sentence(advice).replace(/:\.$/, ":")),
      command(line),
    );
  };
  renew($("troubles"), troubles.map(item));
  $("trouble").hidden = troubles.length === 0;
}
