"""The words that stand around an answer, in the languages that models most often reply in.

Each text is a list of alternatives for a regular expression. The collections hold plain words.
"""
# ruff: noqa: RUF001

ANSWER = (
    "answer|antwort|antwoord|réponse|respuesta|resposta|risposta|odpowiedź|cevap|jawaban|đáp án|"
    "ответ|відповідь|الجواب|الإجابة|उत्तर|คำตอบ|(?:最终|正确|最終|正確)?答案|答え|回答|正解|정답|답"
)
IS = " is\\b| ist\\b| est\\b| es\\b| é\\b| è\\b|是|为|為|は|은"
BEFORE_ANSWER = (
    "(?:so|thus|hence|therefore|actually|the|my|final|correct|die|la|a|итак|правильный),? |"
    "(?:所以|因此|したがって)[，、]?"
)
LABELS = (
    "labels?|tags?|categor(?:y|ies)|kategorien?|étiquettes?|catégories?|etiquetas?|categor[ií]as?|"
    "метк[аи]|категори[яи]|التصنيف|标签|標籤|类别|類別|分类|ラベル|カテゴリー?|레이블|라벨"
)
SCORE = (
    "score|rating|grade|bewertung|punktzahl|puntuación|pontuação|punteggio|оценка|балл|"
    "分数|评分|得分|評分|スコア|点数|評価|점수|평점"
)
AND = r"(?:^|\s)(?:and|und|et|en|y|e|и|ve|dan|그리고)\s|\sو|以及|和|与|與|及|と"
POLITE_ENDING = "です|입니다"

NONE_OF_THEM = {
    *("none", "keine", "geen", "aucun", "aucune", "ninguno", "ninguna", "nenhum", "nenhuma"),
    *("nessuno", "nessuna", "нет", "لا شيء", "无", "無", "没有", "沒有", "なし", "없음"),
}
BOOLEANS = {
    **dict.fromkeys(
        ("true", "yes", "ja", "oui", "sí", "sim", "да", "是", "はい", "네", "예"), True
    ),
    **dict.fromkeys(("false", "no", "nein", "non", "não", "нет", "否", "いいえ", "아니요"), False),
}
